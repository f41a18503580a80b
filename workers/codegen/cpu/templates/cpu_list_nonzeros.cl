% import "cpu_tile.cl" as cpu with context
% import "cpu_lists.cl" as lists with context
// A work-item lists the non-zeros among `pass` terms of each of a block of lines.
{{ cpu.declarations() }}
enum { RUN = 16, DEEPEST = 256 };
const long k0 = id0 * pass, top = id1 * block_lines;
const int depth = min(pass, inner - k0), height = min(block_lines, lines - top);
global const {{ read.element }} *source = {{ (a, b)[operand] }} + start;
global scalar *values = (global scalar *)scratch + top * inner + k0 * height;
global uchar *places = scratch + lines * inner * sizeof(scalar) + top * inner + k0 * height;
global uchar *lengths = scratch + lines * inner * (sizeof(scalar) + 1) + id0 * lines + top;

long count = 0;
for (int first = 0; first < height; first += RUN) {
    const int run = min((int)RUN, height - first);
    % if across
    // Lines run down the operand, so a strip of them is transposed first.
    vec strip[RUN][DEEPEST / LANES + 2];
    const int whole = run == RUN ? depth / LANES * LANES : 0;
    for (int k = 0; k < whole; k += LANES) {
        global const {{ read.element }} *rows = source + (k0 + k) * pitch + top + first;
        #pragma unroll
        for (int i = 0; i < LANES; i++) PREFETCH(rows + i * pitch + 2 * RUN);
        #pragma unroll 1
        for (int r = 0; r < RUN; r += 4) {
            {{ cpu.transpose("rows + %d * pitch + r", "strip[r + %d][k / LANES]", read) }}
        }
    }
    for (int k = whole; k < depth; k++) {
        SHORT_LOOP
        for (int r = 0; r < run; r++) ((scalar *)strip[r])[k] = {{ read.along("source + (k0 + k) * pitch + top + first + r", 1) }};
    }
    % endif
    for (int r = 0; r < run; r++) {
        const long before = count;
        % if across
        const scalar *line = (scalar *)strip[r];
        % set eight, one = "vload8(0, line + k)", "line[k]"
        % else
        global const {{ read.element }} *line = source + (top + first + r) * pitch + k0;
        {{ cpu.fetch("line + AHEAD * pitch", "depth + " ~ read.cache_line, read) }}
        % set eight, one = read.along("line + k", 8), read.along("line + k", 1)
        % endif
        int k = 0;
        for (; k + 8 <= depth; k += 8) count += list_global_{{ scalar }}({{ eight }}, 0, 255, k, values + count, places + count);
        SHORT_LOOP
        for (; k < depth; k++) {
            const scalar value = {{ one }};
            values[count] = value, places[count] = k;
            count += value != 0;
        }
        lengths[first + r] = count - before;
    }
}
