% import "cpu_images.cl" as shared with context
% import "cpu_lists.cl" as lists with context
// A work-item owns a block of columns, and a split of the bands of windows. Each column lists the
// pixels that won, and adds up their patches, which lie in a strip whose pixels are whole vectors.
{{ shared.declarations() }}
enum { WINDOWS_Y = {{ windows[0] }}, WINDOWS_X = {{ windows[1] }}, BAND = {{ band }}, BANDS = (WINDOWS_Y + BAND - 1) / BAND };
enum { PIXEL = ({{ patches.channels }} + LANES - 1) / LANES, WIDTH = 2 * WINDOWS_X + {{ patches.x.taps - 1 }}, LINE = WIDTH * PIXEL };
enum { ROWS = 2 * BAND + {{ patches.y.taps - 1 }}, RUN_PANELS = {{ panels }}, PARTS = {{ patches.y.taps }} * RUN_PANELS, BLOCK = {{ block }}, CHUNK = {{ chunk }} };
global const {{ from_a.element }} *a = {{ a }};
global const {{ from_b.element }} *b = {{ b }};
const long first_column = id0 * BLOCK, split = id1;
const int width = min((long)BLOCK, columns - first_column);

// The last panel of a row of taps may run over, into values that are never stored.
vec strip[ROWS * LINE + RUN_PANELS * VECTORS] ALIGNED;
for (int j = ROWS * LINE; j < sizeof strip / sizeof(vec); j++) strip[j] = 0;
{{ shared.zeroed_sums("PARTS", ["BLOCK", "VECTORS"]) }}

for (long band = images * BANDS * split / splits; band < images * BANDS * (split + 1) / splits; band++) {
    const long image = band / BANDS, top = band % BANDS * BAND;
    mask flags = 0;
    for (int r = 0; r < ROWS; r++) {
        #pragma unroll 1
        for (int x = 0; x < WIDTH; x++) {
            const long source_y = 2 * top + r - {{ patches.y.before }}, source_x = x - {{ patches.x.before }};
            const bool exists = (ulong)source_y < source_height && (ulong)source_x < source_width;
            global const {{ from_a.element }} *pixel = a + ((image * source_height + source_y) * source_width + source_x) * channels;
            for (long v = 0; v < PIXEL; v++) {
                const vec value = exists ? {{ from_a.load("pixel + min(v * LANES, channels - LANES)", tile.lanes) }} : (vec)0;
                strip[r * LINE + x * PIXEL + v] = value, {{ lists.watch("value") }};
            }
        }
    }
    // If the strip is tainted, each of a window's four pixels takes a turn, whether or not it won.
    const int turns = {{ lists.tainted() }} ? 4 : 1, count = min((long)BAND, WINDOWS_Y - top) * WINDOWS_X;
    for (int next = 0; next < turns * ((count + CHUNK - 1) / CHUNK); next++) {
        const int first_window = next / turns * CHUNK, chunk = min(count - first_window, (int)CHUNK), turn = next % turns;
        scalar all_values[BLOCK][CHUNK + 1];
        int all_places[BLOCK][CHUNK + 1], lengths[BLOCK];
        for (int c0 = 0; c0 < width; c0 += 8) {
            // The last eight columns move back, so that they all exist.
            const long column = min(first_column + c0, columns - 8);
            int8 length = 0;
            #pragma unroll 1
            for (int w = first_window; w < first_window + chunk; w++) {
                const long at = ((image * WINDOWS_Y + top) * WINDOWS_X + w) * columns + column;
                {{ scalar }}8 value = {{ from_b.load("b + at", 8) }};
                int8 winner = convert_int8(vload8(0, {{ winners }} + at)), kept = convert_int8(value != 0) & (winner < 4);
                if (turns > 1) {
                    {{ shared.skip_padding("2 * (top + w / WINDOWS_X) + turn / 2", "w % WINDOWS_X * 2 + turn % 2", patches.y.pixels, patches.x.pixels) }}
                    value = convert_{{ mask_type }}8(winner == turn) ? value : ({{ scalar }}8)0, winner = turn, kept = -1;
                }
                const int8 place = w / WINDOWS_X * 2 * LINE + w % WINDOWS_X * 2 * PIXEL + (winner >> 1) * LINE + (winner & 1) * PIXEL;
                % for lane in range(8)
                all_values[c0 + {{ lane }}][length.s{{ lane }}] = value.s{{ lane }}, all_places[c0 + {{ lane }}][length.s{{ lane }}] = place.s{{ lane }};
                % endfor
                length -= kept;
            }
            vstore8(length, 0, lengths + c0);
        }
        #pragma unroll 1
        for (int n = 0; n < PARTS; n++) {
            const vec *panel = strip + n / RUN_PANELS * LINE + n % RUN_PANELS * VECTORS;
            for (int c = 0; c < (width + 7) / 8 * 8; c++) {
                if (lengths[c] == 0) continue;
                const scalar *values = all_values[c];
                const int *places = all_places[c];
                vec tile[VECTORS];
                {{ lists.each("tile[v] = 0") }}
                {{ lists.accumulate(0, "lengths[c]", step=1) }}
                {{ lists.each("sums[n][c][v] += tile[v]") }}
            }
        }
    }
}

// A pixel's last channels lie at the end of its last vector, which moved back.
#pragma unroll 1
for (long row = 0; row < taps_y * taps_x * channels; row++) {
    const int tap = row / channels, c = row % channels;
    const int place = tap % taps_x * PIXEL * LANES + (c < (PIXEL - 1) * LANES ? c : c + PIXEL * LANES - channels);
    const scalar *line = (scalar *)sums[tap / taps_x * RUN_PANELS + place / PANEL] + place % PANEL;
    #pragma unroll 1
    for (int c0 = 0; c0 < width; c0 += 8) {
        const long column = min(first_column + c0, columns - 8);
        const {{ scalar }}8 eight = ({{ scalar }}8)({% for lane in range(8) %}line[(c0 + {{ lane }}) * PANEL]{{ ", " if not loop.last }}{% endfor %});
        {{ store("eight", 8) }}
    }
}
