% import "cpu_tile.cl" as cpu with context
% import "cpu_images.cl" as shared with context
% set axis_y, axis_x = patches.y, patches.x
// A work-item owns a block of columns, and a split of the bands of rows. It packs a band's gradients
// into a panel, and multiplies that by the strip of the image that the band reads.
{{ shared.declarations() }}
global const {{ from_a.element }} *a = {{ a }};
global const {{ from_b.element }} *b = {{ b }};
enum { BAND = {{ strip.band }}, BANDS = ({{ strip.lines }} + BAND - 1) / BAND, LINE = {{ strip.width * patches.channels }} };
enum { WIDTH = {{ strip.phases_x[0].pixels }}, ROWS = {{ patches.depth }}, BLOCK = {{ panels }} };
const long first_panel = id0 * BLOCK, split = id1;
const int panels = min((long)BLOCK, PANELS - first_panel);

scalar strip[{{ strip.rows }} * LINE] ALIGNED;
vec panel[BAND][WIDTH * VECTORS] ALIGNED;
{{ shared.zeroed_sums("BLOCK", ["(ROWS + TILE_ROWS)", "VECTORS"]) }}
// Where in a patch each row reads. Those that pad a tile repeat the last, and are never stored.
int offsets[ROWS + TILE_ROWS];
SHORT_LOOP
for (int r = 0; r < ROWS + TILE_ROWS; r++) {
    const int row = min(r, ROWS - 1), tap = row / channels;
    offsets[r] = tap / taps_x * {{ axis_y.dilation }} * LINE + tap % taps_x * {{ axis_x.dilation }} * channels + row % channels;
}

for (long band = images * BANDS * split / splits; band < images * BANDS * (split + 1) / splits; band++) {
    const long image = band / BANDS, first_line = band % BANDS * BAND;
    const int lines = min((long)BAND, {{ strip.lines }} - first_line);
    {{ shared.fill_strip("first_line * %d + %d" % (axis_y.stride, strip.top), strip.rows, strip.left, strip.width) }}
    #pragma unroll 1
    for (int p = 0; p < panels; p++) {
        for (int line = 0; line < lines; line += {{ 2 if windows else 1 }}) {
            % if windows
            const long first = (image * {{ windows[0] }} + (first_line + line) / 2) * {{ windows[1] }};
            % else
            const long first = (image * image_height + first_line + line) * image_width;
            % endif
            #pragma unroll 1
            for (int x = 0; x < WIDTH{{ " / 2" if windows }}; x++) {
                #pragma unroll
                for (int v = 0; v < VECTORS; v++) {
                    const long at = (first + x) * columns + {{ shared.start("(first_panel + p) * VECTORS + v") }};
                    const vec gradient = {{ from_b.load("b + at", tile.lanes) }};
                    % if windows
                    const mask winner = convert_{{ mask_type }}{{ tile.lanes }}(vload{{ tile.lanes }}(0, {{ winners }} + at));
                    #pragma unroll
                    for (int t = 0; t < 4; t++) panel[line + t / 2][(2 * x + t % 2) * VECTORS + v] = winner == t ? gradient : (vec)0;
                    % else
                    panel[line][x * VECTORS + v] = gradient;
                    % endif
                }
            }
        }
        #pragma unroll 1
        for (int top = 0; top < ROWS; top += TILE_ROWS) {
            const int height = ROWS - top;
            % call(high) cpu.with_tile()
            #pragma unroll 1
            for (int line = 0; line < lines; line++) {
                const scalar *values = strip + line * {{ axis_y.stride }} * LINE;
                {{ cpu.accumulate("WIDTH", "values[offsets[top + r] + k * %d * channels]" % axis_x.stride, "panel[line][k * VECTORS + v]", high) }}
            }
            {{ cpu.each("sums[p][top + r][v] += tile[r][v]", high) }}
            % endcall
        }
    }
}

#pragma unroll 1
for (long row = 0; row < ROWS; row++) {
    #pragma unroll 1
    for (int v = 0; v < min((long)panels * VECTORS, (columns + LANES - 1) / LANES - first_panel * VECTORS); v++) {
        const long column = {{ shared.start("first_panel * VECTORS + v") }};
        {{ store("sums[v / VECTORS][row][v % VECTORS]", tile.lanes) }}
    }
}
