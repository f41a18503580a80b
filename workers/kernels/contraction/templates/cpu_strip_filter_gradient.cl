% import "cpu_tile.cl" as cpu with context
% import "cpu_images.cl" as images_ with context
% set y_, x_ = patches.y, patches.x
// A work-item owns a block of columns, and a piece of the bands of rows. It packs a band's gradients
// into a panel, and multiplies that by the strip of the image that the band reads.
{{ images_.declarations() }}
global const scalar *a = {{ a }}, *b = {{ b }};
enum { BAND = {{ strip.band }}, BANDS = ({{ strip.lines }} + BAND - 1) / BAND, LINE = {{ strip.width * patches.channels }} };
enum { WIDTH = {{ strip.phases_x[0].pixels }}, ROWS = {{ patches.depth }}, BLOCK = {{ panels }} };
const long first_panel = id0 * BLOCK, piece = id1;
const int panels = min((long)BLOCK, PANELS - first_panel);

scalar strip[{{ strip.rows }} * LINE] ALIGNED;
vec panel[BAND][WIDTH * VECTORS] ALIGNED, sums[BLOCK][ROWS + TILE_ROWS][VECTORS] ALIGNED;
for (int j = 0; j < sizeof sums / sizeof(vec); j++) ((vec *)sums)[j] = 0;
// Where in a patch each row reads. Those that pad a tile repeat the last, and are never stored.
int offsets[ROWS + TILE_ROWS];
SHORT_LOOP
for (int r = 0; r < ROWS + TILE_ROWS; r++) {
    const int row = min(r, ROWS - 1), tap = row / channels;
    offsets[r] = tap / taps_x * {{ y_.dilation }} * LINE + tap % taps_x * {{ x_.dilation }} * channels + row % channels;
}

for (long band = images * BANDS * piece / pieces; band < images * BANDS * (piece + 1) / pieces; band++) {
    const long image = band / BANDS, first_line = band % BANDS * BAND;
    const int lines = min((long)BAND, {{ strip.lines }} - first_line);
    {{ images_.fill_strip("first_line * %d + %d" % (y_.stride, strip.top), strip.rows, strip.left, strip.width) }}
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
                    const long at = (first + x) * columns + {{ images_.start("(first_panel + p) * VECTORS + v") }};
                    const vec gradient = vload{{ tile.lanes }}(0, b + at);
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
            % call cpu.with_tile()
            #pragma unroll 1
            for (int line = 0; line < lines; line++) {
                const scalar *values = strip + line * {{ y_.stride }} * LINE;
                {{ cpu.accumulate("WIDTH", "values[offsets[top + r] + k * %d * channels]" % x_.stride, "panel[line][k * VECTORS + v]") }}
            }
            {{ cpu.each("sums[p][top + r][v] += tile[r][v]") }}
            % endcall
        }
    }
}

#pragma unroll 1
for (long row = 0; row < ROWS; row++) {
    #pragma unroll 1
    for (int v = 0; v < min((long)panels * VECTORS, (columns + LANES - 1) / LANES - first_panel * VECTORS); v++) {
        const long column = {{ images_.start("first_panel * VECTORS + v") }};
        {{ store("sums[v / VECTORS][row][v % VECTORS]", tile.lanes) }}
    }
}
