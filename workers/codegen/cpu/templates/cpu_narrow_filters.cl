% import "cpu_images.cl" as shared with context
// Copies one tap of the filters, as [tap][vector of channels][column].
{{ shared.declarations() }}
global const {{ from_b.element }} *b = {{ b }} + {{ "(taps_y * taps_x - 1 - id0)" if reverse else "id0" }} * channels * columns;
global scalar *packed = (global scalar *)scratch + id0 * ((channels + LANES - 1) / LANES) * columns * LANES;

for (long first = 0; first < channels; first += LANES) {
    SHORT_LOOP
    for (int j = 0; j < columns * LANES; j++) {
        // The last vector moves back, and has zeros where it overlaps the one before.
        const long c = min(first, channels - LANES) + j % LANES, column = j / LANES;
        packed[first * columns + j] = c < first ? 0 : {{ from_b.load("b + column * channels + c" if reverse else "b + c * columns + column") }};
    }
}
