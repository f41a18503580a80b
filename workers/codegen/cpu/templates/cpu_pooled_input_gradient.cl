% import "cpu_images.cl" as shared with context
% import "cpu_lists.cl" as lists with context
% set before_y, before_x = patches.y.taps - 1 - patches.y.before, patches.x.taps - 1 - patches.x.before
% set left = patches.x.taps * columns - (panels - 1) * tile.columns
// A work-item owns a share of the images, and walks down each in bands of windows. Each pixel lists
// the channels that it won, and adds their filters to the padded `rows` of the images' gradient.
{{ shared.declarations() }}
enum { WINDOWS_Y = {{ windows[0] }}, WINDOWS_X = {{ windows[1] }}, BAND = {{ band }}, PASS = {{ depth }} };
enum { RUN_PANELS = {{ panels }}, ROWS = 2 * BAND + {{ patches.y.taps - 1 }}, LINE = {{ line }} };
global const {{ from_a.element }} *a = {{ a }};
global const vec *filters = (global const vec *)scratch;

mask flags = 0;
for (long j = 0; j < taps_y * RUN_PANELS * channels * VECTORS; j++) {{ lists.watch("filters[j]") }};
const uint forced = {{ lists.tainted() }} ? 255 : 0;

scalar rows[ROWS * LINE] ALIGNED;
for (long image = images * id0 / shares; image < images * (id0 + 1) / shares; image++) {
    for (int j = 0; j < ROWS * LINE; j++) rows[j] = 0;
    for (long top = 0; 2 * top < image_height + {{ before_y }}; top += BAND) {
        const int count = clamp(WINDOWS_Y - top, 0L, (long)BAND) * WINDOWS_X;
        for (int first_window = 0; first_window < count; first_window += {{ chunk }}) {
            const int chunk = min(count - first_window, {{ chunk }});
            for (long k0 = 0; k0 < channels; k0 += PASS) {
                scalar values[{{ 4 * chunk }} * PASS + 8];
                uchar places[{{ 4 * chunk }} * PASS + 8];
                // The pixels that won something: where each one's list ends, and where it adds.
                int ends[{{ 4 * chunk }} + 1], targets[{{ 4 * chunk }} + 1], listed = 0, end = 0;
                for (int w = first_window; w < first_window + chunk; w++) {
                    const long window = ((image * WINDOWS_Y + top) * WINDOWS_X + w) * channels;
                    #pragma unroll 1
                    for (int n = 0; n < 4; n++) {
                        // Going down first keeps neighbours in the list from adding to the same place.
                        const int dy = n % 2, dx = n / 2, before = end;
                        {{ shared.skip_padding("2 * (top + w / WINDOWS_X) + dy", "w % WINDOWS_X * 2 + dx", patches.y.sources, patches.x.sources) }}
                        #pragma unroll 2
                        for (long k = k0; k < min(k0 + PASS, channels); k += 8) {
                            const long at = min(k, channels - 8);
                            const {{ scalar }}8 gradient = {{ from_a.load("a + window + at", 8) }};
                            const {{ mask_type }}8 winner = convert_{{ mask_type }}8(vload8(0, {{ winners }} + window + at));
                            const {{ scalar }}8 won = winner == 2 * dy + dx ? gradient : ({{ scalar }}8)0;
                            end += list_private_{{ scalar }}(won, forced, 255 << (k - at), at - k0, values + end, places + end);
                        }
                        ends[listed] = end, targets[listed] = (w / WINDOWS_X * 2 + dy) * LINE + (w % WINDOWS_X * 2 + dx) * columns;
                        listed += end > before;
                    }
                }
                #pragma unroll 1
                for (int n = 0; n < taps_y * RUN_PANELS; n++) {
                    global const vec *panel = filters + (n * channels + k0) * VECTORS;
                    scalar *origin = rows + n / RUN_PANELS * LINE + n % RUN_PANELS * PANEL;
                    long first = 0;
                    for (int pixel = 0; pixel < listed; pixel++) {
                        vec tile[VECTORS];
                        {{ lists.each("tile[v] = 0") }}
                        {{ lists.accumulate("first", "ends[pixel]", "global ") }}
                        first = ends[pixel];
                        % if left < tile.columns
                        if (n % RUN_PANELS == RUN_PANELS - 1) {
                            // The panel's padding lies over other pixels, and may have made a NaN.
                            % for v in range(left // tile.lanes, tile.vectors)
                            tile[{{ v }}] = (mask)({{ range(v * tile.lanes, (v + 1) * tile.lanes) | join(", ") }}) < {{ left }} ? tile[{{ v }}] : (vec)0;
                            % endfor
                        }
                        % endif
                        scalar *sums = origin + targets[pixel];
                        {{ lists.each("vstore%d(vload%d(v, sums) + tile[v], v, sums)" % (tile.lanes, tile.lanes)) }}
                    }
                }
            }
        }
        // No later window reaches the band's own rows.
        for (long y = max(2 * top - {{ before_y }}, 0L); y < min(2 * (top + BAND) - {{ before_y }}, image_height); y++) {
            for (long x = 0; x < image_width; x++) {
                const scalar *sums = rows + (y + {{ before_y }} - 2 * top) * LINE + (x + {{ before_x }}) * columns;
                const long row = (image * image_height + y) * image_width + x;
                #pragma unroll 1
                for (long next = 0; next < columns; next += {{ store_lanes }}) {
                    const long column = min(next, columns - {{ store_lanes }});
                    {{ store("vload%d(0, sums + column)" % store_lanes if store_lanes > 1 else "sums[column]", store_lanes) }}
                }
            }
        }
        if (2 * (top + BAND) >= image_height + {{ before_y }}) break;
        for (int j = 0; j < (ROWS - 2 * BAND) * LINE; j++) rows[j] = rows[2 * BAND * LINE + j];
        for (int j = (ROWS - 2 * BAND) * LINE; j < ROWS * LINE; j++) rows[j] = 0;
    }
}
