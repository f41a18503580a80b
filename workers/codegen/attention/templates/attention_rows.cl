{# One target a job. Here a vector's lanes are depths, or else sources. #}
% from "jobs.cl" import each_job with context
% import "attention_parts.cl" as parts with context
% set n = tile.lanes
{{ parts.sizes() }}
{{ each_job() }} {
    const long target = job % targets, head = job / targets % heads, example = job / targets / heads;
    const long group = head / (heads / groups);
    vec query[KEY_VECTORS], sums[VALUE_VECTORS], total = 0;
    float largest = -FLT_MAX;
    % for vector in query.widened(query.at("example", "target", "head"))
    query[{{ loop.index0 }}] = {{ vector }};
    % endfor
    for (int j = 0; j < VALUE_VECTORS; j++) sums[j] = 0;
    {{ parts.begin_head() }}
    for (long first_source = 0; first_source < sources; first_source += SOURCES) {
        const int width = min(sources - first_source, (long)SOURCES), vectors = (width + LANES - 1) / LANES;
        vec scores[SOURCES / LANES], highest = largest;
        scores[vectors - 1] = 0;
        % for step, operands in steps
        % set s = loop.index0
        % if step.change in (Change.BIAS, Change.MASK, Change.ORDER)
        vec line{{ s }}[SOURCES / LANES];
        % if step.change == Change.ORDER
        line{{ s }}[vectors - 1] = 0;
        const long limit{{ s }} = *{{ operands[1].at("example", "head", "target") }};
        for (int k = 0; k < width; k++) {
            ((scalar *)line{{ s }})[k] = *{{ operands[0].at("example", "head", "0", "first_source + k") }} {{ ">" if step.keeps else "<=" }} limit{{ s }};
        }
        % else
        {
            {{ parts.read_line("line%d" % s, step, operands[0], "target") }}
        }
        % endif
        % endif
        % endfor
        for (int k = 0; k < width; k++) {
            vec product = 0;
            // The unused part of a cache is not read.
            if (1{% for step, operands in steps %}{{ " && !((scalar *)line%d)[k]" % loop.index0 if step.hides }}{% endfor %}) {
                {{ key.pointer }}row = {{ key.at("example", "first_source + k", "group") }};
                {{ parts.ask_for(key, "example", "first_source + k + AHEAD", "group") }}
                % for vector in key.widened("row")
                product = fma({{ vector }}, query[{{ loop.index0 }}], product);
                % endfor
            }
            {{ parts.over_lanes("sum", "product") }}
            ((scalar *)scores)[k] = sum;
        }
        for (int k = 0; k < vectors; k++) {
            vec x = scores[k];
            % for step, operands in steps
            % if step.change == Change.SCALE
            x *= scale{{ loop.index0 }};
            % elif step.change == Change.TANH
            x = {{ tanh("x") }};
            % elif step.change == Change.BIAS
            x += line{{ loop.index0 }}[k];
            % else
            x = line{{ loop.index0 }}[k] != 0 ? (vec){{ number(step.fill) }} : x;
            % endif
            % endfor
            scores[k] = x = (test)({{ range(n) | join(", ") }}) < width - k * LANES ? x : (vec)(-INFINITY);
            highest = x > highest ? x : highest;
        }
        {{ parts.over_lanes("most", "highest", "max(%s, %s)") }}
        {{ parts.exponential("shrink", "(vec)(largest - most)") }}
        largest = most, total *= shrink;
        for (int k = 0; k < vectors; k++) {
            {{ parts.exponential("weight", "scores[k] - most") }}
            total += scores[k] = weight;
        }
        {{ written_out("sums[j] *= shrink", j=value.widened("") | length) }}
        for (int k = 0; k < width; k++) {
            const float weight = ((scalar *)scores)[k];
            if (weight == 0) continue;
            {{ value.pointer }}row = {{ value.at("example", "first_source + k", "group") }};
            {{ parts.ask_for(value, "example", "first_source + k + AHEAD", "group") }}
            % for vector in value.widened("row")
            sums[{{ loop.index0 }}] = fma({{ vector }}, (vec)weight, sums[{{ loop.index0 }}]);
            % endfor
        }
    }
    {{ parts.over_lanes("whole", "total") }}
    const float inverse = 1.0f / {{ "(whole < 0.5f ? 0.5f : whole)" if is_safe else "whole" }};
    % if 0 in results
    global float *row = {{ results[0].at("example", "target", "head") }};
    #pragma unroll
    for (int j = 0; j < VALUE_VECTORS; j++) {
        {{ parts.put(results[0], "row", "j", "sums[j] * inverse") }}
    }
    % endif
    % for at, statistic in ((1, "largest"), (2, "inverse")) if at in results
    *{{ results[at].at("example", "head", "target") }} = {{ statistic }};
    % endfor
}
