{# What the convolution kernels share. geometry.py explains bands; a region is a pair of them. #}

% macro declarations()
% set y, x = patches.y, patches.x
const {{ index }} source_height = {{ sized(y.sources, "source_height") }}, source_width = {{ sized(x.sources, "source_width") }};
const {{ index }} image_height = {{ sized(y.pixels, "image_height") }}, image_width = {{ sized(x.pixels, "image_width") }};
const {{ index }} channels = {{ sized(patches.channels, "channels") }}, pitch = {{ sized(patches.pitch, "channels") }};
const {{ index }} columns = {{ sized(columns, "columns") }}, group_columns = {{ sized(group_columns, "columns") }};
const int taps_y = {{ y.taps }}, taps_x = {{ x.taps }};
// How far apart a band's pixels and its taps are (step), and how far their sources (stride).
const int pixel_step_y = {{ y.spacing }}, pixel_stride_y = {{ y.stride }}, tap_step_y = {{ y.tap_step }}, tap_stride_y = {{ y.source_step }};
const int pixel_step_x = {{ x.spacing }}, pixel_stride_x = {{ x.stride }}, tap_step_x = {{ x.tap_step }}, tap_stride_x = {{ x.source_step }};
typedef struct { int pixel, pixels, tap, taps, source; } Band;
% for name, bands in (("y", bands_y), ("x", bands_x))
const Band bands_{{ name }}[] = {
    % for band in bands
    % set which = name ~ loop.index0
    { {{- sized(band.pixel, "pixel_" ~ which) }}, {{ sized(band.pixels, "pixels_" ~ which) }}, {{ band.tap }}, {{ band.taps }}, {{ sized(band.source, "source_" ~ which) -}} },
    % endfor
};
% endfor
enum { BANDS_X = {{ bands_x | length }}, REGIONS = {{ bands_y | length }} * BANDS_X };
{%- endmacro %}

% macro open_region()
const Band down = bands_y[region / BANDS_X], across = bands_x[region % BANDS_X];
{%- endmacro %}

{# A region's pixels are counted image by image and row by row. #}
% macro seek(pixel)
long image = {{ pixel }} / across.pixels / down.pixels;
int y = {{ pixel }} / across.pixels % down.pixels, x = {{ pixel }} % across.pixels;
{%- endmacro %}

% macro advance()
if (++x == across.pixels) {
    x = 0;
    if (++y == down.pixels) y = 0, image++;
}
{%- endmacro %}

% macro source_pixel()
(image * source_height + down.source + y * pixel_stride_y) * source_width
    + across.source + x * pixel_stride_x
{%- endmacro %}

% macro result_pixel()
(image * image_height + down.pixel + y * pixel_step_y) * image_width
    + across.pixel + x * pixel_step_x
{%- endmacro %}
