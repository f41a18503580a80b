% import "cpu_tile.cl" as cpu with context
% import "cpu_images.cl" as shared with context
% set axis_y, axis_x = patches.y, patches.x
{# Written out, a short run would have the compiler keep, and spill, the values that pixels share. #}
% set adjacent = axis_x.spacing == 1 and axis_x.dilation == 1 and patches.channels not in (2, 3, 4)
% set space = "global " if strip.in_place else ""
// A work-item owns a share of the bands of rows. A tile's pixels lie at fixed distances in the strip
// that a band reads, and every tap exists there. The pixels of each phase use the same taps.
{{ shared.declarations() }}
global const {{ from_a.element }} *a = {{ a }};
enum { BAND = {{ strip.band }}, BANDS = ({{ strip.lines }} + BAND - 1) / BAND, LINE = {{ (axis_x.sources if strip.in_place else strip.width) * patches.channels }} };
typedef struct { int pixel, pixels, tap, taps, source; } Phase;
% for name, phases in (("y", strip.phases_y), ("x", strip.phases_x))
const Phase phases_{{ name }}[] = {
    % for phase in phases
    { {{- phase.pixel }}, {{ phase.pixels }}, {{ phase.tap }}, {{ phase.taps }}, {{ phase.source -}} },
    % endfor
};
% endfor
% if not strip.in_place
scalar strip[{{ strip.rows }} * LINE] ALIGNED;
% endif

for (long band = images * BANDS * id0 / shares; band < images * BANDS * (id0 + 1) / shares; band++) {
    const long image = band / BANDS, first_line = band % BANDS * BAND;
    % if strip.in_place
    global const scalar *origin = a + image * source_height * LINE;
    % else
    const long top = first_line * {{ axis_y.stride }} + {{ strip.top }};
    {{ shared.fill_strip("top", strip.rows, strip.left, strip.width) }}
    const scalar *origin = strip - top * LINE - ({{ strip.left }}) * channels;
    % endif
    #pragma unroll 1
    for (int p = 0; p < {% block panels %}PANELS{% endblock %}; p++) {
        global const vec *panel = (global const vec *)scratch + p * taps_y * taps_x * channels * VECTORS;
        #pragma unroll 1
        for (int phase = 0; phase < {{ strip.phases_y | length * strip.phases_x | length }}; phase++) {
            const Phase down = phases_y[phase / {{ strip.phases_x | length }}], across = phases_x[phase % {{ strip.phases_x | length }}];
            for (long line = first_line; line < min(first_line + BAND, (long)down.pixels); line += {{ 2 if pooling else 1 }}) {
                #pragma unroll 1
                for (long next = 0; next < across.pixels; next += {{ 2 if pooling else "TILE_ROWS" }}) {
                    % if pooling
                    const long first = next;
                    % set place = "r / 2 * LINE + r % 2 * channels"
                    % else
                    // The last tile moves back, so that all its pixels exist.
                    const long first = min(next, (long)across.pixels - TILE_ROWS);
                    const long first_row = (image * image_height + down.pixel + line * {{ axis_y.spacing }}) * image_width + across.pixel + first * {{ axis_x.spacing }};
                    #pragma unroll
                    for (int r = 0; r < TILE_ROWS; r++) {
                        {{ shared.fetch_row("first_row + r * %d" % axis_x.spacing) }}
                    }
                    % set place = "r * %d * channels" % axis_x.stride
                    % endif
                    {{ space }}const scalar *corner = origin + (down.source + line * {{ axis_y.stride }}) * LINE + (across.source + first * {{ axis_x.stride }}) * channels;
                    {{ cpu.zeroed() }}
                    % block multiply scoped
                    #pragma unroll 1
                    for (int i = 0; i < down.taps; i++) {
                        #pragma unroll 1
                        for (int j = 0; j < {{ 1 if adjacent else "across.taps" }}; j++) {
                            const long tap = (down.tap + i * {{ axis_y.tap_step }}) * taps_x + across.tap + j * {{ axis_x.tap_step }};
                            global const vec *filters = panel + tap * channels * VECTORS;
                            {{ space }}const scalar *values = corner + i * {{ axis_y.source_step }} * LINE + j * {{ axis_x.source_step }} * channels;
                            {{ cpu.accumulate_fixed(patches.channels * (axis_x.taps if adjacent else 1), "values[%s + k]" % place, "filters[k * VECTORS + v]") }}
                        }
                    }
                    % endblock
                    vec sums[VECTORS][TILE_ROWS];
                    {{ cpu.each("sums[v][r] = tile[r][v]") }}
                    % block finish scoped
                    #pragma unroll 1
                    for (int v = 0; v < min((long)VECTORS, (columns + LANES - 1) / LANES - p * VECTORS); v++) {
                        const long column = {{ shared.start("p * VECTORS + v") }};
                        % if pooling
                        const long y = line / 2, x = first / 2;
                        const vec *square = sums[v];
                        {{ shared.store_square() }}
                        % else
                        #pragma unroll
                        for (int r = 0; r < TILE_ROWS; r++) {
                            const long row = first_row + r * {{ axis_x.spacing }};
                            {{ store("sums[v][r]", tile.lanes) }}
                        }
                        % endif
                    }
                    % endblock
                }
            }
        }
    }
}
