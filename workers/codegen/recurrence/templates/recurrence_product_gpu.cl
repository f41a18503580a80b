for (int column = get_local_id(0); column < {{ product.columns }}; column += get_local_size(0)) {
    enum { INNER = {{ product.inner }}, PANEL = {{ gpu_panel }} };
    global const scalar *weights = (global const scalar *)(scratch + {{ start }}) + column / PANEL * INNER * PANEL + column % PANEL;
    % for r in range(gpu_rows)
    global const scalar *line{{ r }} = {{ product.rows }} + min(first_row + {{ r }}, end_row - 1) * INNER;
    scalar sum{{ r }} = 0;
    % endfor
    #pragma unroll 8
    for (int k = 0; k < INNER; k++) {
        const scalar weight = weights[k * PANEL];
        % for r in range(gpu_rows)
        sum{{ r }} = fma(line{{ r }}[k], weight, sum{{ r }});
        % endfor
    }
    % for r in range(gpu_rows)
    if (first_row + {{ r }} < end_row) {{ product.result }}[(first_row + {{ r }}) * {{ product.columns }} + column] = sum{{ r }};
    % endfor
}
barrier(CLK_GLOBAL_MEM_FENCE);
