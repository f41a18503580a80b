{# What the depthwise kernels share. A vector's lanes are channels, so nothing is packed. #}

% macro declarations()
% set y, x = patches.y, patches.x
typedef {{ scalar }} scalar;
typedef {{ scalar }}{{ lanes if lanes > 1 }} vec;
enum { LANES = {{ lanes }}, VECTORS = {{ vectors }}, BLOCKS = ({{ columns }} + LANES * VECTORS - 1) / (LANES * VECTORS) };
const {{ index }} source_height = {{ y.sources }}, source_width = {{ x.sources }}, source_channels = {{ patches.pitch }};
const {{ index }} image_height = {{ y.pixels }}, image_width = {{ x.pixels }}, columns = {{ columns }};
const int taps_y = {{ y.taps }}, taps_x = {{ x.taps }};
global const {{ from_a.element }} *a = {{ a }};
global const {{ from_b.element }} *b = {{ b }};
{%- endmacro %}

{# The last vector overlaps the one before it, so that every lane exists. #}
% macro each_vector(statements)
#pragma unroll
for (int v = 0; v < VECTORS; v++) {
    const {{ index }} column = min((block * VECTORS + v) * LANES, columns - LANES);
    {{ statements }}
}
{%- endmacro %}

{# The values at `line[n * times / over]`, for the LANES columns n from `column` on. #}
{% macro load(operand, line, times=1, over=1) -%}
{% if lanes > 1 and times == over -%}
{{ operand.load(line ~ " + column", lanes) }}
{%- else -%}
(vec)({% for n in range(lanes) %}{{ operand.load("%s + (column + %d) * %s / %s" % (line, n, times, over)) }}{{ ", " if not loop.last }}{% endfor %})
{%- endif %}
{%- endmacro %}

{# Declares `source_y` or `source_x` for a tap of a pixel, and skips a tap that reads nothing. #}
% macro find_source(name, axis, tap)
const {{ index }} place_{{ name }} = {{ name }} * {{ axis.stride }} + {{ tap }} * {{ axis.dilation }} - ({{ axis.before }});
const {{ index }} source_{{ name }} = place_{{ name }} / {{ axis.spacing }};
if (place_{{ name }} < 0 || source_{{ name }} >= {{ axis.sources }} || place_{{ name }} % {{ axis.spacing }}) continue;
{%- endmacro %}

% macro seek(pixel)
{{ index }} x = {{ pixel }} % image_width, y = {{ pixel }} / image_width % image_height, image = {{ pixel }} / image_width / image_height;
{%- endmacro %}

% macro advance()
if (++x == image_width) {
    x = 0;
    if (++y == image_height) y = 0, image++;
}
{%- endmacro %}
