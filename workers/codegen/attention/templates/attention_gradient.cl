% from "jobs.cl" import each_job with context
% from "cpu_tile.cl" import accumulate, each, zeroed with context
% import "attention_parts.cl" as parts with context
% set n = tile.lanes
% set grad, output, saved_largest, saved_inverse = saved
% set needs_scores = results.keys() | reject("eq", 2) | list

{# Packs the block of the query or of the output's gradient, for sums over the targets. #}
% macro pack_rows(block, tensor)
SHORT_LOOP
for (int i = 0; i < panels * PANEL; i += TERMS) {
    {{ tensor.pointer }}row = {{ tensor.at("example", "min(first_target + i, targets - 1)", "head") }};
    % if packing.terms > 1
    {{ tensor.pointer }}next = {{ tensor.at("example", "min(first_target + i + 1, targets - 1)", "head") }};
    % endif
    % set vectors = tensor.across("row", "next")
    % for vector in vectors + ["0"] * (-(vectors | length) % tile.vectors)
    {{ block }}[{{ loop.index0 // tile.vectors }}][i / TERMS][{{ loop.index0 % tile.vectors }}] = {{ vector }};
    % endfor
}
% endmacro

{# Keeps a vector of panel p's weights, for sums over the targets. #}
% macro keep(weights, x)
% if packing.terms > 1
vstore{{ n // 2 }}(as_float{{ n // 2 }}(bfloat_bits{{ n }}(round_bfloat{{ n }}({{ x }}))), v, (scalar *){{ weights }}[p][k]);
% else
{{ weights }}[p][k][v] = {{ x }};
% endif
% endmacro

{# Adds to each source's row of a result the block's rows, times their weights. #}
% macro by_source(tensor, weights, block, name)
for (int e = 0; e * VECTORS < {{ name }}_VECTORS; e++) {
    for (int j = 0; j < most; j += TILE_ROWS) {
        % for r in range(tile.rows)
        % for first in range(0, tile.columns, 16)
        PREFETCH({{ tensor.at("example", "first_source + j + %d" % r, "group") }} + e * PANEL + {{ first }});
        % endfor
        % endfor
        {{ zeroed() }}
        for (int p = 0; p < panels; p++) {
            if (j >= counts[p]) continue;
            {{ accumulate("PANEL / TERMS", "*((scalar *)" ~ weights ~ "[p][j + r] + k)", block ~ "[e][p * (PANEL / TERMS) + k][v]") }}
        }
        vec finished[TILE_ROWS][VECTORS];
        {{ each("finished[r][v] = tile[r][v]") }}
        SHORT_LOOP
        for (int r = 0; r < TILE_ROWS && j + r < most; r++) {
            global float *row = {{ tensor.at("example", "first_source + j + r", "group") }};
            % for v in range(tile.vectors)
            {{ parts.put(tensor, "row", "e * VECTORS + %d" % v, "finished[r][%d]" % v, "1") }}
            % endfor
        }
    }
}
% endmacro

{{ parts.sizes() }}
{{ each_job() }} {
    const long part = job % turns, group = job / turns % groups, example = job / turns / groups;
    const long blocks = (targets + TARGETS - 1) / TARGETS, sharers = heads / groups;
    const long own_sources = (part + turn) % turns * SOURCES;
    for (long first_source = own_sources; !turn && first_source < sources; first_source += turns * SOURCES) {
        for (long source = first_source; source < min(first_source + SOURCES, sources); source++) {
            % for number in (1, 2) if number in results
            for (int j = 0; j < {{ results[number].depth }}; j++) {{ results[number].at("example", "source", "group") }}[j] = 0;
            % endfor
        }
    }
    for (long block = part; block < sharers * blocks; block += turns) {
        const long head = group * sharers + block / blocks, first_target = block % blocks * TARGETS;
        const int panels = (min(targets - first_target, (long)TARGETS) + PANEL - 1) / PANEL;
        vec queries[PANELS][KEY_WIDTH * LANES][VECTORS], grads[PANELS][VALUE_WIDTH * LANES][VECTORS];
        vec query_rows[(KEY_VECTORS + VECTORS - 1) / VECTORS][TARGETS / TERMS][VECTORS];
        vec grad_rows[(VALUE_VECTORS + VECTORS - 1) / VECTORS][TARGETS / TERMS][VECTORS];
        vec sums[PANELS][KEY_VECTORS * LANES + TILE_ROWS][VECTORS];
        vec largest[PANELS][VECTORS], inverses[PANELS][VECTORS], means[PANELS][VECTORS];
        {{ parts.begin_head() }}
        {{ parts.begin_targets() }}
        // The derivative of the steps, wherever a weight is not zero.
        const float slope = 1.0f{% for step, _ in steps %}{{ " * scale%d" % loop.index0 if step.change == Change.SCALE }}{% endfor %};
        for (int p = 0; p < panels; p++) {
            {{ parts.pack_targets("queries[p]", query, "KEY") }}
            {{ parts.pack_targets("grads[p]", grad, "VALUE") }}
            SHORT_LOOP
            for (int i = 0; i < PANEL; i++) {
                const long target = {{ parts.target_of("i") }};
                {{ grad.pointer }}grad = {{ grad.at("example", "target", "head") }};
                {{ output.pointer }}output = {{ output.at("example", "target", "head") }};
                {{ parts.ask_for(output, "example", "target + AHEAD", "head") }}
                vec product = 0;
                % set outputs = output.widened("output")
                % for vector in grad.widened("grad")
                product = fma({{ vector }}, {{ outputs[loop.index0] }}, product);
                % endfor
                {{ parts.over_lanes("mean", "product") }}
                ((scalar *)means[p])[i] = mean;
                ((scalar *)largest[p])[i] = *{{ saved_largest.at("example", "head", "target") }};
                ((scalar *)inverses[p])[i] = first_target + p * PANEL + i < targets ? *{{ saved_inverse.at("example", "head", "target") }} : 0;
            }
            % call parts.each_score("KEY_VECTORS * LANES + TILE_ROWS")
            sums[p][k][v] = 0;
            % endcall
        }
        {{ pack_rows("query_rows", query) if 1 in results }}
        {{ pack_rows("grad_rows", grad) if 2 in results }}
        for (long first_source = own_sources; first_source < sources; first_source += turns * SOURCES) {
            const int width = min(sources - first_source, (long)SOURCES);
            vec keys[SOURCES + 1][KEY_WIDTH], values[SOURCES][VALUE_WIDTH];
            % if packing.terms > 1
            vec key_pairs[SOURCES / TERMS + 1][KEY_VECTORS];
            % endif
            vec weights[PANELS][SOURCES][VECTORS / TERMS], of_products[PANELS][SOURCES][VECTORS / TERMS];
            int counts[PANELS], most = 0;
            bool is_packed = false;
            {{ parts.begin_sources() }}
            for (int p = 0; p < panels; p++) {
                % if 3 in results
                for (int i = 0; i < PANEL && first_target + p * PANEL + i < targets; i++) {
                    for (int k = 0; k < width; k++) {{ results[3].at("example", "head", "first_target + p * PANEL + i", "first_source") }}[k] = 0;
                }
                % endif
                counts[p] = 0;
                {{ parts.count_visible() }}
                if (!count) continue;
                if (!is_packed) {
                    {{ parts.pack_along("keys", key) }}
                    {{ parts.pack_along("values", value) }}
                    {{ parts.pack_across("key_pairs", key) if packing.terms > 1 }}
                    is_packed = true;
                }
                vec scores[SOURCES][VECTORS], slopes[SOURCES][VECTORS], of_weights[SOURCES][VECTORS];
                {{ parts.by_pair("scores", "keys", "queries[p]", "KEY") }}
                {{ parts.apply_steps(has_slopes) }}
                {{ parts.skip_if_negligible() }}
                counts[p] = count, most = max(most, count);
                {{ parts.by_pair("of_weights", "values", "grads[p]", "VALUE") if needs_scores }}
                {{ parts.draw() if dropout }}
                % set gained = " * gains[k][v]" if dropout else ""
                % call parts.each_score()
                {{ parts.exponential("unscaled", "scores[k][v] - largest[p][v]") }}
                const vec weight = unscaled * inverses[p][v];
                {{ keep("weights", "weight" ~ gained) }}
                % if needs_scores
                const vec of_score = weight * (of_weights[k][v]{{ gained }} - means[p][v]);
                const vec of_product = of_score * {{ "slopes[k][v]" if has_slopes else "slope" }};
                {{ keep("of_products", "of_product") }}
                {{ "scores[k][v] = of_product;" if packing.terms > 1 }}
                {{ "of_weights[k][v] = of_score;" if 3 in results }}
                % endif
                % endcall
                for (int k = count; k % TILE_ROWS; k++) {
                    for (int v = 0; v < VECTORS / TERMS; v++) weights[p][k][v] = of_products[p][k][v] = 0;
                }
                % if 3 in results
                for (int i = 0; i < PANEL && first_target + p * PANEL + i < targets; i++) {
                    global float *row = {{ results[3].at("example", "head", "first_target + p * PANEL + i", "first_source") }};
                    for (int k = 0; k < count; k++) row[k] = ((scalar *)of_weights[k])[i];
                }
                % endif
                % if 0 in results
                % if packing.terms > 1
                {{ parts.by_target("sums[p]", "scores", "key_pairs", "KEY") }}
                % else
                {{ parts.by_target("sums[p]", "of_products[p]", "keys", "KEY") }}
                % endif
                % endif
            }
            {{ by_source(results[1], "of_products", "query_rows", "KEY") if 1 in results }}
            {{ by_source(results[2], "weights", "grad_rows", "VALUE") if 2 in results }}
        }
        % if 0 in results
        for (int p = 0; p < panels; p++) {
            {{ parts.put_targets(results[0], "sums[p]", "KEY", "turn") }}
        }
        % endif
    }
}
