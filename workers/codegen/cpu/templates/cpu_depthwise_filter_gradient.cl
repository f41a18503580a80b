% import "cpu_tile.cl" as cpu with context
% import "cpu_depthwise.cl" as depthwise with context
% set x = patches.x
// A work-item owns some blocks of channels, and a split of the cells. A tile's rows are adjacent taps.
{{ depthwise.declarations() }}
const long split = id1, blocks = columns / (BLOCK * LANES);
const long begin_column = blocks * id0 / shares * BLOCK * LANES;
const long end_column = id0 + 1 < shares ? blocks * (id0 + 1) / shares * BLOCK * LANES : columns;
// Each cell is summed apart, since short sums, added up, round less than one long one.
vec gradients[{{ room }}][BLOCK] ALIGNED, totals[{{ most_blocks }} * TAPS_Y * TAPS_X][BLOCK];
SHORT_LOOP
for (long n = 0; n < (end_column - begin_column + BLOCK * LANES - 1) / (BLOCK * LANES) * TAPS_Y * TAPS_X; n++) {
    #pragma unroll
    for (int v = 0; v < BLOCK; v++) totals[n][v] = 0;
}

for (long cell = cells * split / splits; cell < cells * (split + 1) / splits; cell++) {
    {{ depthwise.open_cell() }}
    for (long first_column = begin_column, own = 0; first_column < end_column; first_column += BLOCK * LANES, own += TAPS_Y * TAPS_X) {
        {{ depthwise.fill_strip() }}
        for (long y = first_y; y < end_y; y++) {
            SHORT_LOOP
            for (long x = first_x; x < end_x; x++) {
                const long row = (image * image_height + y) * image_width + x;
                {{ depthwise.copy("gradients[(y - first_y) * cell_width + x - first_x]", from_b, b, "row") }}
                {{ depthwise.fetch_ahead([b]) }}
            }
        }
        SHORT_LOOP
        for (int i = 0; i < TAPS_Y; i++) {
            SHORT_LOOP
            for (int next = 0; next < TAPS_X; next += TILE_ROWS) {
                // The last tile steps back, and leaves the taps that it shares to the one before.
                const int j = min(next, TAPS_X - TILE_ROWS);
                SHORT_LOOP
                for (int p = 0; p < BLOCK && first_column + p * LANES < end_column; p += VECTORS) {
                    {{ cpu.zeroed() }}
                    SHORT_LOOP
                    for (long y = first_y; y < end_y; y++) {
                        {{ depthwise.find_line() }}
                        const vec *values = line + j * {{ x.dilation }} * BLOCK + p, *gradient = gradients[(y - first_y) * cell_width] + p;
                        SHORT_LOOP
                        for (long x = first_x; x < end_x; x++, values += {{ x.stride }} * BLOCK, gradient += BLOCK) {
                            {{ cpu.each("tile[r][v] = fma(values[r * %d * BLOCK + v], gradient[v], tile[r][v])" % x.dilation) }}
                        }
                    }
                    {{ cpu.each("if (j + r >= next) totals[own + i * TAPS_X + j + r][p + v] += tile[r][v]") }}
                }
            }
        }
    }
}

for (long first_column = begin_column, own = 0; first_column < end_column; first_column += BLOCK * LANES, own += TAPS_Y * TAPS_X) {
    SHORT_LOOP
    for (long row = 0; row < TAPS_Y * TAPS_X; row++) {
        SHORT_LOOP
        for (int v = 0; v < BLOCK && first_column + v * LANES < end_column; v++) {
            const long column = {{ depthwise.start("v") }};
            {{ store("totals[own + row][v]", tile.lanes) }}
        }
    }
}
