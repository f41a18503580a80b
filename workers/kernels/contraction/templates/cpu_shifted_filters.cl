% import "cpu_images.cl" as shared with context
% set lanes, taps = tile.lanes, patches.taps
{# One tap's weights for channel c and the columns from `column` on. #}
{% macro weights(tap) -%}
{% if reverse -%}
(vec)({% for lane in range(lanes) %}b[(({{ taps - 1 }} - {{ tap }}) * columns + column + {{ lane }}) * channels + c]{{ ", " if not loop.last }}{% endfor %})
{%- else -%}
vload{{ lanes }}(0, b + ({{ tap }} * channels + c) * columns + column)
{%- endif %}
{%- endmacro %}
// Copies one vector of one panel of the filters, as [panel][tap][channel][vector].
{{ shared.declarations() }}
global const scalar *b = {{ b }};
const long column = {{ shared.start("id0") }};
global vec *panel = (global vec *)scratch + id0 / VECTORS * {{ 16 if transformed else taps }} * channels * VECTORS + id0 % VECTORS;

SHORT_LOOP
for (long c = 0; c < channels; c++) {
    % if transformed
    // Along each axis, three taps become (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2).
    vec g[9], rows[4][3];
    SHORT_LOOP
    for (int tap = 0; tap < 9; tap++) g[tap] = {{ weights("tap") }};
    #pragma unroll
    for (int j = 0; j < 3; j++) {
        const vec ends = g[j] + g[6 + j];
        rows[0][j] = g[j], rows[1][j] = (ends + g[3 + j]) / 2, rows[2][j] = (ends - g[3 + j]) / 2, rows[3][j] = g[6 + j];
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        const vec ends = rows[i][0] + rows[i][2];
        const vec four[4] = {rows[i][0], (ends + rows[i][1]) / 2, (ends - rows[i][1]) / 2, rows[i][2]};
        #pragma unroll
        for (int j = 0; j < 4; j++) panel[((4 * i + j) * channels + c) * VECTORS] = four[j];
    }
    % else
    SHORT_LOOP
    for (int tap = 0; tap < {{ taps }}; tap++) panel[(tap * channels + c) * VECTORS] = {{ weights("tap") }};
    % endif
}
