% extends "gpu.cl"
% import "patches.cl" as image with context
% block prologue
{{ image.declarations() }}
const Band down = bands_y[0], across = bands_x[0];
const {{ index }} group = layer, rows = taps_y * taps_x * channels, inner = images * image_height * image_width;
% endblock

% block find_a
const {{ index }} x = k % image_width, y = k / image_width % image_height, image = k / image_width / image_height;
const {{ index }} c = m % channels, i = m / channels / taps_x, j = m / channels % taps_x;
{{ image.find_source() }}
% endblock

% block find_b
% if pooled
const {{ index }} x = k % image_width, y = k / image_width % image_height, image = k / image_width / image_height;
{{ image.find_window("y", "x", "n", "columns") }}
% else
const {{ index }} at = k * columns + group * group_columns + n;
% endif
% endblock

% block find_row
const {{ index }} row = m;
% endblock
