% import "cpu_tile.cl" as cpu with context
// Copies one tap of one panel of the filters, so that a tile later reads them in one run.
{{ cpu.declarations() }}
global const scalar *b = {{ b }};
const long taps = {{ patches.y.taps * patches.x.taps }}, channels = {{ patches.channels }}, columns = {{ columns }};
const long tap = get_global_id(0), panel = get_global_id(1);
const int width = min((long)PANEL, columns - panel * PANEL);
global scalar *packed = (global scalar *)scratch + (panel * taps + tap) * channels * PANEL;

for (long c = 0; c < channels; c++) {
    % if reverse
    global const scalar *line = b + ((taps - 1 - tap) * columns + panel * PANEL) * channels + c;
    for (int j = 0; j < PANEL; j++) packed[c * PANEL + j] = j < width ? line[j * channels] : 0;
    % else
    global const scalar *line = b + (tap * channels + c) * columns + panel * PANEL;
    for (int j = 0; j < PANEL; j++) packed[c * PANEL + j] = j < width ? line[j] : 0;
    % endif
}
