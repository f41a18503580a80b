% import "cpu_images.cl" as shared with context
% import "cpu_winograd.cl" as winograd with context
% set taps = patches.taps
// Copies one vector of one panel of the filters, as [panel][tap][channel][vector].
{{ shared.declarations(any_sizes=True) }}
global const {{ from_b.element }} *b = {{ b }};
const long column = {{ shared.start("id0") }};
% if transformed
{{ winograd.filter_layout() }}
const scalar limit = (scalar){{ most_spread }} * LANES * channels;
vec spread = 0;
% endif
global vec *panel = (global vec *)scratch + id0 / VECTORS * {{ "PANEL_PITCH" if transformed else taps ~ " * channels * VECTORS" }} + id0 % VECTORS;

SHORT_LOOP
for (long c = 0; c < channels; c++) {
    % if transformed
    // Along each axis, three taps become (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2).
    vec g[9], rows[4][3];
    SHORT_LOOP
    for (int tap = 0; tap < 9; tap++) g[tap] = {{ shared.weights("tap") }};
    vec largest = fabs(g[0]), least = largest;
    #pragma unroll
    for (int tap = 1; tap < 9; tap++) {
        const vec size = fabs(g[tap]);
        largest = size > largest ? size : largest, least = size < least ? size : least;
    }
    // One tap in a few thousand is tiny by chance, so it counts for a quarter of the limit at most.
    // One that is lost in its neighbours' rounding counts in full.
    const vec ratio = largest > 0 ? largest / least : (vec)0;
    spread += ratio > limit / 4 && ratio < 0x1p26f ? (vec)(limit / 4) : ratio;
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
    for (int tap = 0; tap < {{ taps }}; tap++) panel[(tap * channels + c) * VECTORS] = {{ shared.weights("tap") }};
    % endif
}
% if transformed
{{ winograd.join_lanes("total", "spread") }}
panel[UNEVEN] = total <= limit ? 0 : NAN;
% endif
