{# What the two Winograd kernels share. cpu/winograd.py gives the method. #}

% macro declarations()
typedef {{ scalar }}{{ source_lanes }} run;
enum { RUN = {{ source_lanes }} };
const long SQUARES_Y = {{ sized(squares[0], "squares_y") }}, SQUARES_X = {{ sized(squares[1], "squares_x") }};
// Sixteen matrices, MATRIX apart, each with a row of PITCH channels for each square of a batch.
const long PITCH = {{ sized(pitch, "pitch") if is_whole else pitch }}, MATRIX = {{ sized(matrix, "matrix") if is_whole else matrix }};
scalar patches[16 * {{ room }}] ALIGNED;
{%- endmacro %}

{# A panel of the filters has sixteen matrices, and then vectors: NaN if its taps are uneven, or else 0. #}
% macro filter_layout()
const long UNEVEN = 16 * channels * VECTORS, PANEL_PITCH = UNEVEN + VECTORS;
{%- endmacro %}

{# Declares `name`, which is a vector's lanes joined by an operator. #}
% macro join_lanes(name, vector, operator="+", type=scalar)
const {{ type }}{{ tile.lanes }} {{ name }}{{ tile.lanes }} = {{ vector }};
% for lanes in (8, 4, 2) if lanes < tile.lanes
const {{ type }}{{ lanes }} {{ name }}{{ lanes }} = {{ name }}{{ 2 * lanes }}.lo {{ operator }} {{ name }}{{ 2 * lanes }}.hi;
% endfor
const {{ type }} {{ name }} = {{ name }}2.lo {{ operator }} {{ name }}2.hi;
{%- endmacro %}

{# Whether the pixel (i, j) of a patch lies in the image. #}
{% macro has_pixel(i, j) %}(ulong)(top + {{ i }}) < source_height && (ulong)(left + {{ j }}) < source_width{% endmacro %}

{# Declares where the 4 x 4 pixels begin that the square at (image, y, x) reads. #}
% macro find_patch(first_channel)
const long top = 2 * y - ({{ patches.y.before }}), left = 2 * x - ({{ patches.x.before }});
global const {{ from_a.element }} *corner = a + ((image * source_height + top) * source_width + left) * channels + {{ first_channel }};
{%- endmacro %}

% macro _transform(count, exists)
#pragma unroll 1
for (long next = 0; next < {{ count }}; next += RUN) {
    const long c = min(next, {{ count }} - RUN);
    run d[4][4];
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        #pragma unroll
        for (int j = 0; j < 4; j++) {
            d[i][j] = {{ exists }} ? {{ from_a.load("corner + (i * source_width + j) * channels + c", source_lanes) }} : (run)0;
        }
    }
    % for i, combined in ((1, "d[1][j] + d[2][j]"), (2, "d[2][j] - d[1][j]"), (0, "d[0][j] - d[2][j]"), (3, "d[1][j] - d[3][j]"))
    {
        run e[4];
        #pragma unroll
        for (int j = 0; j < 4; j++) e[j] = {{ combined }};
        % for value in ("e[0] - e[2]", "e[1] + e[2]", "e[2] - e[1]", "e[1] - e[3]")
        vstore{{ source_lanes }}({{ value }}, 0, patches + {{ 4 * i + loop.index0 }} * MATRIX + t * PITCH + c);
        % endfor
    }
    % endfor
}
{%- endmacro %}

{# Fills row t of the sixteen matrices from `count` channels of the 4 x 4 pixels that a square reads. #}
% macro transform_patch(first_channel, count)
{{ find_patch(first_channel) }}
#pragma unroll
for (int i = 2; i < 4; i++) {
    // The next row of squares is the first to read these.
    for (int j = 0; j < 2 * channels; j += {{ from_a.cache_line }}) PREFETCH(corner + ((i + 2) * source_width + 1) * channels + j);
}
if (top >= 0 && left >= 0 && top + 4 <= source_height && left + 4 <= source_width) {
    {{ _transform(count, "true") }}
} else {
    {{ _transform(count, has_pixel("i", "j")) }}
}
{%- endmacro %}
