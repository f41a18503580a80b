% import "cpu_tile.cl" as cpu with context
% import "cpu_depthwise.cl" as depthwise with context
// A work-item owns a share of the cells. A tile's rows are adjacent pixels, which share their loads.
{{ depthwise.declarations() }}
const long begin_column = 0, end_column = columns;
vec weights[TAPS_Y * TAPS_X][BLOCK], sums[TILE_ROWS][BLOCK];

for (long cell = cells * id0 / shares; cell < cells * (id0 + 1) / shares; cell++) {
    {{ depthwise.open_cell() }}
    for (long first_column = 0; first_column < columns; first_column += BLOCK * LANES) {
        SHORT_LOOP
        for (int tap = 0; tap < TAPS_Y * TAPS_X; tap++) {
            {{ depthwise.copy("weights[tap]", from_b, b, "TAPS_Y * TAPS_X - 1 - tap" if reverse else "tap") }}
        }
        {{ depthwise.fill_strip() }}
        const int vectors = min((long)BLOCK, (columns - first_column + LANES - 1) / LANES);
        for (long y = first_y; y < end_y; y++) {
            SHORT_LOOP
            for (long x = first_x; x < end_x; x += TILE_ROWS) {
                SHORT_LOOP
                for (int p = 0; p < vectors; p += VECTORS) {
                    {{ cpu.zeroed() }}
                    SHORT_LOOP
                    for (int i = 0; i < TAPS_Y; i++) {
                        {{ depthwise.find_line() }}
                        const vec *values = line + (ulong)(x - first_x) * {{ patches.x.stride }} / {{ patches.x.spacing }} * BLOCK + p, *taps = weights[i * TAPS_X] + p;
                        % for v in range(tile.vectors)
                        % for source, uses in reads
                        % for pixel, tap in uses
                        tile[{{ pixel }}][{{ v }}] = fma(values[{{ source }} * BLOCK + {{ v }}], taps[{{ tap }} * BLOCK + {{ v }}], tile[{{ pixel }}][{{ v }}]);
                        % endfor
                        % endfor
                        % endfor
                    }
                    {{ cpu.each("sums[r][p + v] = tile[r][v]") }}
                }
                SHORT_LOOP
                for (long r = 0; r < min((long)TILE_ROWS, end_x - x); r++) {
                    const long row = (image * image_height + y) * image_width + x + r;
                    {{ depthwise.fetch_ahead(result_buffers) }}
                    #pragma unroll
                    for (int v = 0; v < BLOCK; v++) {
                        if (v >= vectors) break;
                        const long column = {{ depthwise.start("v") }};
                        {{ store("sums[r][v]", tile.lanes) }}
                    }
                }
            }
        }
    }
}
