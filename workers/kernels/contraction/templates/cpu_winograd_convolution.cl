% import "cpu_tile.cl" as cpu with context
% import "cpu_images.cl" as shared with context
% import "cpu_winograd.cl" as winograd with context
// A work-item owns a share of the 2 x 2 squares of the result, and takes a BATCH of them at a time.
{{ shared.declarations() }}
{{ winograd.declarations(patches.channels) }}
global const scalar *a = {{ a }};
vec sums[BATCH][VECTORS][16 + 2] ALIGNED;

const long squares = images * SQUARES_Y * SQUARES_X, tiles = (squares + TILE_ROWS - 1) / TILE_ROWS;
const long end = min(tiles * (id0 + 1) / shares * TILE_ROWS, squares);
for (long first = tiles * id0 / shares * TILE_ROWS; first < end; first += BATCH) {
    const int count = min((long)BATCH, end - first);
    long corners[BATCH];
    {
        {{ shared.seek("first") }}
        // Squares past the last repeat it, and are never stored.
        for (int t = 0; t < (count + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS; t++) {
            {{ winograd.transform_patch(0, "channels") }}
            corners[t] = (image * image_height + 2 * y) * image_width + 2 * x;
            if (t + 1 < count) {
                {{ shared.advance() }}
            }
        }
    }
    for (int p = 0; p < PANELS; p++) {
        #pragma unroll 1
        for (int n = 0; n < 16; n++) {
            global const vec *filters = (global const vec *)scratch + (p * 16 + n) * channels * VECTORS;
            #pragma unroll 1
            for (int top = 0; top < count; top += TILE_ROWS) {
                % if not pooling
                if (n < 2 * TILE_ROWS) {
                    const long row = corners[top + n / 2] + n % 2 * image_width;
                    {{ shared.fetch_row("row") }}
                    {{ shared.fetch_row("row + 1") }}
                }
                % endif
                const scalar *lines = patches[n] + top * PITCH;
                {{ cpu.zeroed() }}
                {{ cpu.accumulate("channels", "lines[r * PITCH + k]", "filters[k * VECTORS + v]") }}
                {{ cpu.each("sums[top + r][v][n] = tile[r][v]") }}
            }
        }
        {{ shared.seek("first") }}
        for (int s = 0; s < count; s++) {
            #pragma unroll 1
            for (int v = 0; v < min((long)VECTORS, (columns + LANES - 1) / LANES - p * VECTORS); v++) {
                const long column = {{ shared.start("p * VECTORS + v") }};
                const vec *m = sums[s][v];
                vec upper[4], lower[4];
                #pragma unroll
                for (int j = 0; j < 4; j++) {
                    upper[j] = m[j] + m[4 + j] + m[8 + j], lower[j] = m[4 + j] - m[8 + j] - m[12 + j];
                }
                const vec square[4] = {
                    upper[0] + upper[1] + upper[2], upper[1] - upper[2] - upper[3],
                    lower[0] + lower[1] + lower[2], lower[1] - lower[2] - lower[3],
                };
                {{ shared.store_square() }}
            }
            {{ shared.advance() }}
        }
    }
}
