% extends "gpu.cl"
% import "patches.cl" as image with context
% macro find_pixel()
const {{ index }} x = m % band_width, y = m / band_width % band_height, image = m / band_width / band_height;
{%- endmacro %}
% macro find_tap()
const {{ index }} c = k % channels, i = k / channels / run, j = k / channels % run;
{%- endmacro %}

% block prologue
{{ image.declarations() }}
// Each region has the same grid, so that pixels are found by dividing by constants.
const {{ index }} region = layer % REGIONS, group = layer / REGIONS, band_height = {{ bands_y[0].pixels }}, band_width = {{ bands_x[0].pixels }};
{{ image.open_region() }}
const {{ index }} rows = images * band_height * band_width, inner = down.taps * across.taps * channels;
const int run = {{ "max(across.taps, 1)" if bands_x | length > 1 else [bands_x[0].taps, 1] | max }};
% endblock

% block find_a
{{ find_pixel() }}
{{ find_tap() }}
{{ image.find_source() }}
% endblock

% block find_b
% if not reverse
const {{ index }} at = k * columns + group * group_columns + n;
% else
{{ find_tap() }}
const {{ index }} tap = (down.tap + i * tap_step_y) * taps_x + across.tap + j * tap_step_x;
const {{ index }} at = ((taps_y * taps_x - 1 - tap) * group_columns + n) * pitch + group * channels + c;
% endif
% endblock

% block find_row
{{ find_pixel() }}
if (y >= down.pixels || x >= across.pixels) continue;
const {{ index }} row = {{ image.result_pixel() }};
% endblock
