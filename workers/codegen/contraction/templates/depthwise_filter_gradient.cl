% import "depthwise.cl" as depthwise with context
% macro each(statement)
#pragma unroll
for (int t = 0; t < TAPS; t++) {
    {{ depthwise.each_vector(statement) }}
}
{%- endmacro %}
// A work-item owns some channels of a few taps in one row of the filters, and a split of the pixels.
{{ depthwise.declarations() }}
enum { TAPS = {{ taps }}, RUNS = ({{ patches.x.taps }} + TAPS - 1) / TAPS, DEPTH = 256 };
const {{ index }} item = {{ "id0" if on_cpu else "get_global_id(0)" }}, block = item % BLOCKS, split = item / BLOCKS / RUNS / taps_y;
const int first_tap = item / BLOCKS % RUNS * TAPS, i = item / BLOCKS / RUNS % taps_y;
if (split >= splits) return;
const {{ index }} span = (pixels + splits - 1) / splits, first = split * span, end = min(first + span, pixels);
{{ depthwise.seek("first") }}
x--;

// Short sums, added up, round less than one long one.
vec sums[TAPS][VECTORS], totals[TAPS][VECTORS];
{{ each("totals[t][v] = 0;") }}
for ({{ index }} k0 = first; k0 < end; k0 += DEPTH) {
    {{ each("sums[t][v] = 0;") }}
    for ({{ index }} k = k0; k < min(k0 + DEPTH, end); k++) {
        {{ depthwise.advance() }}
        {{ depthwise.find_source("y", patches.y, "i") }}
        #pragma unroll
        for (int t = 0; t < TAPS; t++) {
            {{ depthwise.find_source("x", patches.x, "(first_tap + t)") }}
            global const {{ from_a.element }} *values = a + ((image * source_height + source_y) * source_width + source_x) * source_channels;
            {{ depthwise.each_vector("sums[t][v] = fma(%s, %s, sums[t][v]);" % (depthwise.load(from_a, "values", 1, group_columns), depthwise.load(from_b, "b + k * columns"))) }}
        }
    }
    {{ each("totals[t][v] += sums[t][v];") }}
}

for (int t = 0; t < min((int)TAPS, taps_x - first_tap); t++) {
    const {{ index }} row = i * taps_x + first_tap + t;
    {{ depthwise.each_vector(store("totals[t][v]", lanes)) }}
}
