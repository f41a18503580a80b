{# What the kernels share that work on whole rows of an image, or on 2 x 2 squares of its pixels. #}
% import "cpu_tile.cl" as cpu with context

{# A kernel that takes `any_sizes` uses none of these where C needs a constant. #}
% macro declarations(any_sizes=False)
{{ cpu.declarations() }}
typedef {{ mask_type }}{{ tile.lanes }} mask;
% for name, value in (("source_height", patches.y.sources), ("source_width", patches.x.sources), ("channels", patches.channels), ("image_height", patches.y.pixels), ("image_width", patches.x.pixels), ("columns", columns))
const long {{ name }} = {{ sized(value, name) if any_sizes else value }};
% endfor
const int taps_y = {{ patches.y.taps }}, taps_x = {{ patches.x.taps }};
% if any_sizes
const long PANELS = (columns + PANEL - 1) / PANEL;
% else
enum { PANELS = ({{ columns }} + PANEL - 1) / PANEL };
% endif
{%- endmacro %}

{# Declares `sums`, an array of vectors with these sizes, and zeroes it. #}
% macro zeroed_sums(first, rest)
vec all_sums[{{ first }} * {{ rest | join(" * ") }}] ALIGNED;
for (int j = 0; j < sizeof all_sums / sizeof(vec); j++) all_sums[j] = 0;
vec (*sums)[{{ rest | join("][") }}] = (void *)all_sums;
{%- endmacro %}

{# Where a vector starts. One that would pass the last column moves back, so every lane exists. #}
{% macro start(vector) %}min((long)({{ vector }}) * LANES, columns - LANES){% endmacro %}

{# One tap's weights for channel c and the columns from `column` on. #}
{% macro weights(tap) -%}
{% if reverse -%}
(vec)({% for lane in range(tile.lanes) %}{{ from_b.load("b + ((%d - %s) * columns + column + %d) * channels + c" % (patches.taps - 1, tap, lane)) }}{{ ", " if not loop.last }}{% endfor %})
{%- else -%}
{{ from_b.load("b + (%s * channels + c) * columns + column" % tap, tile.lanes) }}
{%- endif %}
{%- endmacro %}

{# Copies rows of an image, from (top, left) on, into `strip`, with zeros where there is no pixel. #}
% macro fill_strip(top, rows, left, width)
% set before, inside = [[-left, 0] | max, width] | min, [[patches.x.sources - left, width] | min - [-left, 0] | max, 0] | max
for (int r = 0; r < {{ rows }}; r++) {
    scalar *to = strip + r * {{ width }} * channels;
    const long source_y = {{ top }} + r;
    if (source_y < 0 || source_y >= source_height) {
        for (long j = 0; j < {{ width }} * channels; j++) to[j] = 0;
        continue;
    }
    global const {{ from_a.element }} *from = a + ((image * source_height + source_y) * source_width + {{ [left, 0] | max }}) * channels;
    for (long j = 0; j < {{ before }} * channels; j++) to[j] = 0;
    for (long j = 0; j < {{ inside }} * channels; j++) to[{{ before }} * channels + j] = {{ from_a.load("from + j", 1) }};
    for (long j = {{ before + inside }} * channels; j < {{ width }} * channels; j++) to[j] = 0;
}
{%- endmacro %}

{# Asks for what the epilogue will read and write for panel p of a row, while its sums are made. #}
% macro fetch_row(row)
% for buffer in result_buffers
% for vector in range(0, tile.vectors, [64 // (itemsize * tile.lanes), 1] | max)
PREFETCH({{ buffer }} + ({{ row }}) * columns + (p * VECTORS + {{ vector }}) * LANES);
% endfor
% endfor
% endmacro

{# Finishes the four `square` sums of the pixels from (2y, 2x) on, at `column`. #}
% macro store_square()
% set odd_y, odd_x = sizes_vary or patches.y.pixels % 2, sizes_vary or patches.x.pixels % 2
% if pooling
vec best;
mask won = 0;
#pragma unroll
for (int t = 0; t < 4; t++) {
    // A pixel past the edge repeats an earlier one, and so never wins.
    const int dy = t / 2{{ " && 2 * y + 1 < image_height" if odd_y }}, dx = t % 2{{ " && 2 * x + 1 < image_width" if odd_x }};
    const long pixel = (image * image_height + 2 * y + dy) * image_width + 2 * x + dx;
    const vec sum = square[2 * dy + dx];
    {{ pooling.candidate(tile.lanes) }}
    // NaN beats any number, and the first of equals wins.
    const mask wins = t ? ~(candidate <= best) & (best == best) : (mask)-1;
    won = select(won, (mask)t, wins);
    best = t ? (wins ? candidate : best) : candidate;
}
const uchar{{ tile.lanes }} winner = convert_uchar{{ tile.lanes }}(won);
const long row = (image * {{ pooling.windows[0] }} + y) * {{ pooling.windows[1] }} + x;
{{ pooling.store_window(tile.lanes) }}
% else
#pragma unroll
for (int t = 0; t < 4; t++) {
    % if odd_y or odd_x
    if (2 * y + t / 2 >= image_height || 2 * x + t % 2 >= image_width) continue;
    % endif
    const long row = (image * image_height + 2 * y + t / 2) * image_width + 2 * x + t % 2;
    {{ store("square[t]", tile.lanes) }}
}
% endif
% endmacro

{# Skips a pixel that only pads a pool's window. #}
% macro skip_padding(y, x, height, width)
% if 2 * windows[0] > height or 2 * windows[1] > width
if ({{ y }} >= {{ height }} || {{ x }} >= {{ width }}) continue;
% endif
% endmacro

{# Squares, or a pool's windows, are counted image by image and row by row. #}
% macro seek(number)
long image = ({{ number }}) / SQUARES_X / SQUARES_Y, y = ({{ number }}) / SQUARES_X % SQUARES_Y, x = ({{ number }}) % SQUARES_X;
{%- endmacro %}

% macro advance()
if (++x == SQUARES_X) {
    x = 0;
    if (++y == SQUARES_Y) y = 0, image++;
}
{%- endmacro %}
