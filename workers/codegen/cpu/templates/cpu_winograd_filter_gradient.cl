% import "cpu_tile.cl" as cpu with context
% import "cpu_images.cl" as shared with context
% import "cpu_winograd.cl" as winograd with context
{# Replaces the nine `taps` of channel c by their plain sums over the split. #}
% macro sum_plainly()
vec recent[9] = {0};
SHORT_LOOP
for (int tap = 0; tap < 9; tap++) taps[tap] = 0;
{{ shared.seek("begin") }}
SHORT_LOOP
for (long number = begin; number < end; number++) {
    {{ winograd.find_patch("first_channel + c") | indent }}
    SHORT_LOOP
    for (int t = 0; t < 4; t++) {
        if (2 * y + t / 2 >= image_height || 2 * x + t % 2 >= image_width) continue;
        const vec gradient = {{ from_b.load("b + ((image * image_height + 2 * y + t / 2) * image_width + 2 * x + t % 2) * columns + column", tile.lanes) }};
        #pragma unroll
        for (int tap = 0; tap < 9; tap++) {
            const int i = tap / 3 + t / 2, j = tap % 3 + t % 2;
            recent[tap] += gradient * ({{ winograd.has_pixel("i", "j") }} ? {{ from_a.load("corner + (i * source_width + j) * channels", 1) }} : 0);
        }
    }
    if ((end - 1 - number) % BATCH == 0) {
        #pragma unroll
        for (int tap = 0; tap < 9; tap++) taps[tap] += recent[tap], recent[tap] = 0;
    }
    {{ shared.advance() | indent }}
}
{%- endmacro %}
// A work-item owns a block of channels by a block of columns, and a split of the 2 x 2 squares.
{{ shared.declarations(any_sizes=True) }}
{{ winograd.declarations() }}
enum { BATCH = {{ batch }}, CHANNELS = {{ block_channels }}, BLOCK = {{ panels }} };
global const {{ from_a.element }} *a = {{ a }};
global const {{ from_b.element }} *b = {{ b }};
// The last block of channels moves back, and leaves those that it shares to the one before.
const long first_panel = id0 * BLOCK, first_channel = min(id1 * CHANNELS, channels - CHANNELS), split = id2;
const int panels = min((long)BLOCK, PANELS - first_panel);

vec gradients[16][(BLOCK * BATCH * VECTORS + 3) / 4 * 4 + 2] ALIGNED;
{{ shared.zeroed_sums(16, ["BLOCK", "(CHANNELS + TILE_ROWS)", "VECTORS"]) }}

const long squares = images * SQUARES_Y * SQUARES_X, begin = squares * split / splits, end = squares * (split + 1) / splits;
{{ shared.seek("begin") }}
for (long first = begin; first < end; first += BATCH) {
    const int count = min((long)BATCH, end - first);
    for (int t = 0; t < count; t++) {
        {{ winograd.transform_patch("first_channel", "(long)CHANNELS") }}
        global const {{ from_b.element }} *square = b + ((image * image_height + 2 * y) * image_width + 2 * x) * columns;
        const bool has_lower = {{ "2 * y + 1 < image_height" if sizes_vary or patches.y.pixels % 2 else "true" }};
        const bool has_right = {{ "2 * x + 1 < image_width" if sizes_vary or patches.x.pixels % 2 else "true" }};
        #pragma unroll 1
        for (int v = 0; v < panels * VECTORS; v++) {
            global const {{ from_b.element }} *at = square + {{ shared.start("first_panel * VECTORS + v") }};
            PREFETCH(at + (2 * image_width + v % 2) * columns), PREFETCH(at + (3 * image_width + v % 2) * columns);
            const vec g00 = {{ from_b.load("at", tile.lanes) }}, g01 = has_right ? {{ from_b.load("at + columns", tile.lanes) }} : (vec)0;
            const vec g10 = has_lower ? {{ from_b.load("at + image_width * columns", tile.lanes) }} : (vec)0;
            const vec g11 = has_lower && has_right ? {{ from_b.load("at + (image_width + 1) * columns", tile.lanes) }} : (vec)0;
            // Along each axis, two values become (g0, g0 + g1, g0 - g1, g1). The last lacks its minus sign.
            const vec rows[4][2] = { {g00, g01}, {g00 + g10, g01 + g11}, {g00 - g10, g01 - g11}, {g10, g11} };
            const long slot = (v / VECTORS * BATCH + t) * VECTORS + v % VECTORS;
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                gradients[4 * i][slot] = rows[i][0], gradients[4 * i + 3][slot] = rows[i][1];
                gradients[4 * i + 1][slot] = rows[i][0] + rows[i][1], gradients[4 * i + 2][slot] = rows[i][0] - rows[i][1];
            }
        }
        {{ shared.advance() }}
    }
    #pragma unroll 1
    for (int n = 0; n < 16; n++) {
        #pragma unroll 1
        for (int p = 0; p < panels; p++) {
            const vec *panel = gradients[n] + p * BATCH * VECTORS;
            #pragma unroll 1
            for (int next = 0; next < CHANNELS; next += TILE_ROWS) {
                const int height = CHANNELS - next;
                % call(high) cpu.with_tile()
                // The last tile moves back too, but keeps its own place among the sums.
                const scalar *lines = patches + n * MATRIX + min(next, CHANNELS - {{ high }});
                {{ cpu.accumulate("count", "lines[k * PITCH + r]", "panel[k * VECTORS + v]", high) }}
                {{ cpu.each("sums[n][p][next + r][v] += tile[r][v]", high) }}
                % endcall
            }
        }
    }
}

% set left = block_channels % tile.rows
% set moved = ((tile.short_rows if left <= tile.short_rows else tile.rows) - left) if left else 0
for (int c = id1 * CHANNELS - first_channel; c < CHANNELS; c++) {
    const int slot = c < CHANNELS - {{ left }} ? c : c + {{ moved }};
    #pragma unroll 1
    for (int v = 0; v < min((long)panels * VECTORS, (columns + LANES - 1) / LANES - first_panel * VECTORS); v++) {
        // Along each axis, four sums become (s0 + (s1 + s2) / 2, (s1 - s2) / 2, (s1 + s2) / 2 - s3).
        vec rows[3][4], taps[9], parts = 0;
        #pragma unroll
        for (int j = 0; j < 4; j++) {
            % for i in range(4)
            const vec s{{ i }} = sums[{{ 4 * i }} + j][v / VECTORS][slot][v % VECTORS];
            % endfor
            rows[0][j] = s0 + (s1 + s2) / 2, rows[1][j] = (s1 - s2) / 2, rows[2][j] = (s1 + s2) / 2 - s3;
            parts += (fabs(s0) + fabs(s1)) + (fabs(s2) + fabs(s3));
        }
        #pragma unroll
        for (int i = 0; i < 3; i++) {
            const vec middle = (rows[i][1] + rows[i][2]) / 2;
            taps[3 * i] = rows[i][0] + middle, taps[3 * i + 1] = (rows[i][1] - rows[i][2]) / 2, taps[3 * i + 2] = middle - rows[i][3];
        }
        const long column = {{ shared.start("first_panel * VECTORS + v") }};
        vec least = fabs(taps[0]);
        #pragma unroll
        for (int tap = 1; tap < 9; tap++) least = fabs(taps[tap]) < least ? fabs(taps[tap]) : least;
        {{ winograd.join_lanes("lack", "parts / %d - least" % most_cancellation) | indent(8) }}
        if (!(lack <= 0)) {
            {{ sum_plainly() | indent(12) }}
        }
        #pragma unroll 1
        for (int tap = 0; tap < 9; tap++) {
            const long row = tap * channels + first_channel + c;
            {{ store("taps[tap]", tile.lanes) }}
        }
    }
}
