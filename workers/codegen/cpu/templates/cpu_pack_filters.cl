% import "cpu_tile.cl" as cpu with context
// Copies one tap of one panel of the filters, so that a tile later reads them in one run.
{{ cpu.declarations() }}
const long taps = {{ patches.y.taps * patches.x.taps }}, inner = {{ sized(patches.channels, "channels") }}, pitch = {{ sized(patches.pitch, "channels") }};
const long columns = {{ sized(columns, "columns") }}, group_columns = {{ sized(group_columns, "columns") }};
const long tap = id1, group = id2, first_column = id0 * PANEL, k0 = 0, depth = inner / {{ from_b.packing.terms }};
const int width = min((long)PANEL, group_columns - first_column);
global const {{ from_b.element }} *b = {{ b }} + {{ "(taps - 1 - tap)" if reverse else "tap" }} * inner * columns + group * {{ "inner" if reverse else "group_columns" }};
global vec *panel = (global vec *)scratch + ((group * ((group_columns + PANEL - 1) / PANEL) + id0) * taps + tap) * depth * VECTORS;
global vec *panels[] = {panel};

% if reverse
{{ cpu.pack_transposed("pitch", from_b) }}
% else
for (long k = 0; k < depth; k++) {
    global const {{ from_b.element }} *line = b + k * {{ from_b.packing.terms }} * columns + first_column;
    {{ cpu.pack_line("columns", from_b) }}
}
% endif
