% import "depthwise.cl" as depthwise with context
% set terms = patches.channels
{{ depthwise.declarations() }}
% if on_cpu
// A work-item owns a share of the pixels.
const long first = pixels * id0 / shares, end = pixels * (id0 + 1) / shares;
const long first_block = 0, end_block = BLOCKS;
% else
// A work-item owns one vector of one pixel, so that neighbours read neighbouring memory.
const {{ index }} first = get_global_id(0) / BLOCKS, end = min(first + 1, pixels);
const {{ index }} first_block = get_global_id(0) % BLOCKS, end_block = first_block + 1;
% endif
{{ depthwise.seek("first") }}

for ({{ index }} row = first; row < end; row++) {
    for ({{ index }} block = first_block; block < end_block; block++) {
        vec sums[VECTORS];
        {{ depthwise.each_vector("sums[v] = 0;") }}
        for (int i = 0; i < taps_y; i++) {
            {{ depthwise.find_source("y", patches.y, "i") }}
            #pragma unroll {{ patches.x.taps if patches.x.taps <= 7 else 1 }}
            for (int j = 0; j < taps_x; j++) {
                {{ depthwise.find_source("x", patches.x, "j") }}
                global const {{ from_a.element }} *values = a + ((image * source_height + source_y) * source_width + source_x) * source_channels;
                % if reverse
                global const {{ from_b.element }} *weights = b + ((taps_y - i) * taps_x - 1 - j) * source_channels;
                for (int c = 0; c < {{ terms }}; c++) {
                    {{ depthwise.each_vector("sums[v] = fma(%s, %s, sums[v]);" % (depthwise.load(from_a, "values + c", terms), depthwise.load(from_b, "weights + c", terms))) }}
                }
                % else
                global const {{ from_b.element }} *weights = b + (i * taps_x + j) * columns;
                {{ depthwise.each_vector("sums[v] = fma(%s, %s, sums[v]);" % (depthwise.load(from_a, "values", 1, group_columns), depthwise.load(from_b, "weights"))) }}
                % endif
            }
        }
        {{ depthwise.each_vector(store("sums[v]", lanes)) }}
    }
    {{ depthwise.advance() }}
}
