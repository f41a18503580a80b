% import "cpu_tile.cl" as cpu with context
% import "cpu_lists.cl" as lists with context
// A work-item multiplies a block of the sparse operand's lines by one panel of the dense operand.
{{ cpu.declarations() }}
enum { DEPTH = {{ depth }}, BLOCK = {{ block }} };
const long columns = {{ sized(columns, "columns") }}, left = id0 * PANEL, top = id1 * block_lines;
const int height = min(block_lines, lines - top), width = min((long)PANEL, length - left);
global const {{ read.element }} *dense = {{ (b, a)[operand] }};
// A vector that would pass the operand's edge moves back, and overlaps the one before it.
long starts[VECTORS];
{{ lists.each("starts[v] = min(left + v * LANES, length - LANES)") }}

vec panel[DEPTH * VECTORS] ALIGNED, sums[BLOCK + 1][VECTORS] ALIGNED;
for (long k0 = 0; k0 < inner; k0 += pass) {
    const int depth = min(pass, inner - k0);
    {{ mask_type }}{{ tile.lanes }} flags = 0;
    % if along_inner
    #pragma unroll 1
    for (int v = 0; v < VECTORS; v++) {
        global const {{ read.element }} *line = dense + starts[v] * inner + k0;
        int k = 0;
        for (; k + 4 <= depth; k += 4) {
            {{ cpu.transpose("line + %d * inner + k", "panel[(k + %d) * VECTORS + v]", read) }}
            {% for name in "wxyz" %}{{ lists.watch(name) }}; {% endfor %}

        }
        SHORT_LOOP
        for (; k < depth; k++) {
            const vec last = (vec)({% for i in range(tile.lanes) %}{{ read.along("line + %d * inner + k" % i, 1) }}{{ ", " if not loop.last }}{% endfor %});
            panel[k * VECTORS + v] = last, {{ lists.watch("last") }};
        }
    }
    % else
    for (int k = 0; k < depth; k++) {
        vec *terms = panel + k * VECTORS;
        global const {{ read.element }} *line = dense + (k0 + k) * length;
        {{ lists.each("terms[v] = %s, %s" % (read.along("line + starts[v]", tile.lanes), lists.watch("terms[v]"))) }}
    }
    % endif

    global const scalar *values = (global const scalar *)scratch + top * inner + k0 * height;
    global const uchar *places = scratch + lines * inner * sizeof(scalar) + top * inner + k0 * height;
    global const uchar *lengths = scratch + lines * inner * (sizeof(scalar) + 1) + k0 / pass * lines + top;
    long first = 0;
    for (int r = 0; r < height; r++) {
        // The next panel arrives meanwhile, a row or a column at a time.
        if (k0 + depth == inner) {
            // So does what the epilogue will read and write.
            % if operand == 0
            const long at = (first_line + top + r) * columns + left;
            % else
            const long at = (left + r % PANEL) * columns + first_line + top + r / PANEL * PANEL;
            % endif
            % for buffer in result_buffers
            {{ cpu.fetch(buffer ~ " + at", "PANEL") }}
            % endfor
        % if along_inner
        } else if (r < width) {
            {{ cpu.fetch("dense + (left + r) * inner + k0 + pass", "DEPTH + " ~ read.cache_line, read) }}
        }
        % else
        } else if (r < depth) {
            {{ cpu.fetch("dense + (k0 + pass + r) * length + left", "PANEL + " ~ read.cache_line, read) }}
        }
        % endif
        vec tile[VECTORS];
        {{ lists.each("tile[v] = 0") }}
        const long end = first + lengths[r];
        {{ lists.accumulate("first", "end") }}
        first = end;
        if (k0) {
            {{ lists.each("tile[v] += sums[r][v]") }}
        }
        {{ lists.each("sums[r][v] = tile[v]") }}
    }

    if (!{{ lists.tainted() }}) continue;
    first = 0;
    for (int r = 0; r < height; r++) {
        const long end = first + lengths[r];
        SHORT_LOOP
        for (int k = 0; k < depth; k++) {
            if (first < end && places[first] == k) {
                first++;
                continue;
            }
            {{ lists.each("sums[r][v] += 0 * panel[k * VECTORS + v]") }}
        }
    }
}

// The sums past the last whole vector lie at the end of the one that moved back.
const int whole = width / LANES * LANES, moved = LANES - width % LANES;
% if operand == 0
for (int r = 0; r < height; r++) {
    const long row = first_line + top + r;
    for (int v = 0; v < width / LANES; v++) {
        const long column = left + v * LANES;
        {{ store("sums[r][v]", tile.lanes) }}
    }
    % if is_ragged(tile.lanes)
    SHORT_LOOP
    for (int j = whole; j < width; j++) {
        const long column = left + j;
        {{ store("((scalar *)sums[r])[j + moved]", 1) }}
    }
    % endif
}
% else
// The lines are the result's columns, so the sums are transposed, a cache line of each at a time.
for (int j0 = 0; j0 < VECTORS * LANES; j0 += 16) {
    vec transposed[16][BLOCK / LANES + 2];
    for (int r = 0; r < height; r += LANES) {
        #pragma unroll 1
        for (int j = 0; j < 16; j += 4) {
            {{ cpu.transpose("(scalar *)sums[r + %d] + j0 + j", "transposed[j + %d][r / LANES]") }}
        }
    }
    for (int i = 0; i < 16; i++) {
        const int j = j0 + i < whole ? j0 + i : j0 + i - moved;
        if (j0 + i >= whole && (j < whole || j >= width)) continue;
        const long row = left + j;
        for (int v = 0; v < height / LANES; v++) {
            const long column = first_line + top + v * LANES;
            {{ store("transposed[i][v]", tile.lanes) }}
        }
        % if is_ragged(tile.lanes)
        SHORT_LOOP
        for (int r = height / LANES * LANES; r < height; r++) {
            const long column = first_line + top + r;
            {{ store("((scalar *)transposed[i])[r]", 1) }}
        }
        % endif
    }
}
% endif
