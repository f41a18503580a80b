% import "cpu_tile.cl" as cpu with context
// Turns one panel of one row of the filters into [out channel][tap and in channel], padded with zeros.
{{ cpu.declarations() }}
const long run = {{ patches.x.taps * columns }}, outputs = {{ patches.channels }}, first = id0 * PANEL;
global const {{ from_b.element }} *b = {{ b }} + (id1 * run + first) * outputs;
global scalar *panel = (global scalar *)scratch + (id1 * {{ panels }} + id0) * outputs * PANEL;

for (long k = 0; k < outputs; k++) {
    SHORT_LOOP
    for (int j = 0; j < PANEL; j++) panel[k * PANEL + j] = first + j < run ? {{ from_b.load("b + j * outputs + k", 1) }} : 0;
}
