% from "jobs.cl" import each_job with context
% import "attention_parts.cl" as parts with context
{{ parts.sizes() }}
{{ each_job() }} {
    // Under a causal order later blocks take longer, so the jobs take them from both ends.
    const long blocks = (targets + TARGETS - 1) / TARGETS, block = job % blocks;
    const long first_target = TARGETS * (block % 2 ? block / 2 : blocks - 1 - block / 2);
    const long head = job / blocks % heads, example = job / blocks / heads, group = head / (heads / groups);
    const int panels = (min(targets - first_target, (long)TARGETS) + PANEL - 1) / PANEL;
    vec queries[PANELS][KEY_WIDTH * LANES][VECTORS], sums[PANELS][VALUE_VECTORS * LANES + TILE_ROWS][VECTORS];
    vec largest[PANELS][VECTORS], totals[PANELS][VECTORS];
    {{ parts.begin_head() }}
    {{ parts.begin_targets() }}
    for (int p = 0; p < panels; p++) {
        {{ parts.pack_targets("queries[p]", query, "KEY") }}
        for (int v = 0; v < VECTORS; v++) largest[p][v] = -FLT_MAX, totals[p][v] = 0;
        % call parts.each_score("VALUE_VECTORS * LANES + TILE_ROWS")
        sums[p][k][v] = 0;
        % endcall
    }
    for (long first_source = 0; first_source < sources; first_source += SOURCES) {
        const int width = min(sources - first_source, (long)SOURCES);
        vec keys[SOURCES][KEY_WIDTH], values[SOURCES / TERMS + 1][VALUE_VECTORS];
        bool is_packed = false;
        {{ parts.begin_sources() }}
        for (int p = 0; p < panels; p++) {
            {{ parts.count_visible() }}
            if (!count) continue;
            if (!is_packed) {
                {{ parts.pack_along("keys", key) }}
                {{ parts.pack_across("values", value) }}
                is_packed = true;
            }
            vec scores[SOURCES][VECTORS], highest[VECTORS], shrink[VECTORS], total[VECTORS];
            {{ parts.by_pair("scores", "keys", "queries[p]", "KEY") }}
            {{ parts.apply_steps() }}
            {{ parts.skip_if_negligible() }}
            {{ written_out("highest[v] = largest[p][v], total[v] = 0", v=tile.vectors) }}
            % call parts.each_score()
            highest[v] = scores[k][v] > highest[v] ? scores[k][v] : highest[v];
            % endcall
            % call parts.each_score()
            {{ parts.exponential("weight", "scores[k][v] - highest[v]") }}
            total[v] += scores[k][v] = weight;
            % endcall
            #pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                {{ parts.exponential("factor", "largest[p][v] - highest[v]") }}
                shrink[v] = factor, largest[p][v] = highest[v], totals[p][v] = fma(totals[p][v], factor, total[v]);
            }
            % if 0 in results
            % if dropout
            {{ parts.draw() }}
            % call parts.each_score()
            scores[k][v] *= gains[k][v];
            % endcall
            % endif
            {{ parts.by_target("sums[p]", "scores", "values", "VALUE", "%s * shrink[v]") }}
            % endif
        }
    }
    for (int p = 0; p < panels; p++) {
        for (int v = 0; v < VECTORS; v++) totals[p][v] = 1.0f / {{ "(totals[p][v] < 0.5f ? (vec)0.5f : totals[p][v])" if is_safe else "totals[p][v]" }};
        % if 0 in results
        % call parts.each_score("VALUE_DEPTH")
        sums[p][k][v] *= totals[p][v];
        % endcall
        {{ parts.put_targets(results[0], "sums[p]", "VALUE") }}
        % endif
    }
    % for at, statistic in ((1, "largest"), (2, "totals")) if at in results
    for (int i = 0; i < TARGETS && first_target + i < targets; i++) *{{ results[at].at("example", "head", "first_target + i") }} = ((scalar *){{ statistic }})[i];
    % endfor
}
