% import "cpu_tile.cl" as cpu with context
% import "cpu_images.cl" as shared with context
% import "cpu_winograd.cl" as winograd with context
{# Replaces the `square` by its plain sums, unless their terms prove large enough to hide its rounding. #}
% macro check_square()
{{ winograd.find_patch(0) }}
vec needed[4], seen[4] = {0}, plain[4] = {0};
// No terms are enough for a sum that is not finite.
#pragma unroll
for (int t = 0; t < 4; t++) needed[t] = square[t] - square[t];
SHORT_LOOP
for (int n = 0; n < 9; n++) {
    #pragma unroll
    for (int t = 0; t < 4; t++) needed[t] += fabs(m[(n / 3 + t / 2) * 4 + n % 3 + t % 2]) / {{ most_cancellation }};
}
SHORT_LOOP
for (long c = 0; c < channels; c++) {
    vec lacking = 0;
    #pragma unroll
    for (int t = 0; t < 4; t++) {
        const vec gap = needed[t] - fabs(square[t]) - seen[t];
        lacking += gap <= 0 ? (vec)0 : gap;
    }
    {{ winograd.join_lanes("lack", "lacking") | indent }}
    if (lack == 0) break;
    SHORT_LOOP
    for (int tap = 0; tap < 9; tap++) {
        const vec weights = {{ shared.weights("tap") }};
        #pragma unroll
        for (int t = 0; t < 4; t++) {
            const int i = tap / 3 + t / 2, j = tap % 3 + t % 2;
            const vec term = weights * ({{ winograd.has_pixel("i", "j") }} ? {{ from_a.load("corner + (i * source_width + j) * channels + c", 1) }} : 0);
            plain[t] += term, seen[t] += fabs(term);
        }
    }
    if (c == channels - 1) {
        #pragma unroll
        for (int t = 0; t < 4; t++) square[t] = plain[t];
    }
}
{%- endmacro %}
// A work-item owns a share of the 2 x 2 squares of the result, and takes a BATCH of them at a time.
{{ shared.declarations(any_sizes=True) }}
{{ winograd.declarations() }}
enum { MOST_BATCH = {{ most_batch }} };
const long BATCH = {{ sized(batch, "batch") }};
{{ winograd.filter_layout() }}
global const {{ from_a.element }} *a = {{ a }};
global const {{ from_b.element }} *b = {{ b }};
vec sums[MOST_BATCH][VECTORS][16 + 2] ALIGNED;

const long squares = images * SQUARES_Y * SQUARES_X, tiles = (squares + TILE_ROWS - 1) / TILE_ROWS;
const long end = min(tiles * (id0 + 1) / shares * TILE_ROWS, squares);
for (long first = tiles * id0 / shares * TILE_ROWS; first < end; first += BATCH) {
    const int count = min(BATCH, end - first);
    long corners[MOST_BATCH];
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
        global const vec *panel = (global const vec *)scratch + p * PANEL_PITCH;
        #pragma unroll 1
        for (int n = 0; n < 16; n++) {
            global const vec *filters = panel + n * channels * VECTORS;
            #pragma unroll 1
            for (int top = 0; top < count; top += TILE_ROWS) {
                % if not pooling
                if (n < 2 * TILE_ROWS) {
                    const long row = corners[top + n / 2] + n % 2 * image_width;
                    {{ shared.fetch_row("row") }}
                    {{ shared.fetch_row("row + 1") }}
                }
                % endif
                const scalar *lines = patches + n * MATRIX + top * PITCH;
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
                vec square[4] = {
                    upper[0] + upper[1] + upper[2], upper[1] - upper[2] - upper[3],
                    lower[0] + lower[1] + lower[2], lower[1] - lower[2] - lower[3],
                };
                // It is NaN where a sum is not finite, or the filters are uneven.
                const vec doubt = fma((square[0] + square[1]) + (square[2] + square[3]), (vec)0, panel[UNEVEN + v]);
                {{ winograd.join_lanes("is_doubtful", "doubt != doubt", "|", mask_type) | indent(16) }}
                if ({{ "__builtin_expect(is_doubtful, 0)" if is_clang else "is_doubtful" }}) {
                    {{ check_square() | indent(20) }}
                }
                {{ shared.store_square() }}
            }
            {{ shared.advance() }}
        }
    }
}
