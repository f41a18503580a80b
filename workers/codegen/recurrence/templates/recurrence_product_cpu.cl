% import "cpu_tile.cl" as cpu with context
{
    enum { INNER = {{ product.inner }}, STEPS = {{ product.steps }}, COLUMNS = {{ product.columns }}, PANELS = (COLUMNS + PANEL - 1) / PANEL, PASS = 256 };
    // Every other step goes backwards, and so begins with the panels that are still in the cache.
    const long way = step & 1 ? -1 : 1;
    const long tiles = (end_row - first_row + TILE_ROWS - 1) / TILE_ROWS;
    for (long p = step & 1 ? PANELS - 1 : 0; 0 <= p && p < PANELS; p += way) {
        global const vec *panel = (global const vec *)(scratch + {{ start }}) + p * STEPS * VECTORS;
        for (long top = first_row; top < end_row; top += TILE_ROWS) {
            const int height = min((long)TILE_ROWS, end_row - top);
            global const {{ rows.element }} *lines[TILE_ROWS];
            #pragma unroll
            for (int r = 0; r < TILE_ROWS; r++) lines[r] = {{ product.rows }} + (top + min(r, height - 1)) * INNER;
            vec sums[TILE_ROWS][VECTORS] ALIGNED;
            % call(high) cpu.with_tile()
            {{ cpu.accumulate("STEPS", rows.along("lines[r] + k * (INNER / STEPS)", 1), "panel[k * VECTORS + v]", high) }}
            {{ cpu.each("sums[r][v] = tile[r][v]", high) }}
            % endcall
            for (int r = 0; r < height; r++) {
                global scalar *line = {{ product.result }} + (top + r) * COLUMNS + p * PANEL;
                if ((p + 1) * PANEL <= COLUMNS) {
                    #pragma unroll
                    for (int v = 0; v < VECTORS; v++) vstore{{ tile.lanes }}(sums[r][v], v, line);
                } else {
                    SHORT_LOOP
                    for (int j = 0; j < COLUMNS % PANEL; j++) line[j] = ((scalar *)sums[r])[j];
                }
            }
        }
    }
}
