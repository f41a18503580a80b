% import "cpu_tile.cl" as cpu with context
% import "matrices.cl" as matrices with context
// A work-item owns a block of the result. It packs DEPTH rows of b into panels, which stay in the
// second-level cache, and multiplies them by one tile of a's rows after another.
{{ cpu.declarations() }}
global const scalar *a = {{ a }}, *b = {{ b }};
enum { DEPTH = {{ depth }}, PANELS = {{ panels }} };
{{ matrices.sizes() }}
const long pass = {{ sized(pass, "pass") }};

const long first_column = id0 * block_columns;
const long first_row = id1 * block_rows, end_row = min(first_row + block_rows, rows);
const long matrix = id2 / pieces, piece = id2 % pieces;
const long first_k = inner * piece / pieces, end_k = inner * (piece + 1) / pieces;
const int width = min(block_columns, columns - first_column);
{{ matrices.select("matrix") }}

vec panels[PANELS][DEPTH * VECTORS];
vec sums[{{ kept_rows }}][PANELS * VECTORS];
% if product.transpose_a
enum { STRIPS = 8 };
scalar strips[STRIPS][DEPTH * 8];
% endif

for (long k0 = first_k; k0 < end_k; k0 += pass) {
    const int depth = min(pass, end_k - k0);
    % if product.transpose_b
    {{ cpu.pack_transposed("b_pitch") }}
    % else
    for (int k = 0; k < depth; k++) {
        global const scalar *line = b + (k0 + k) * b_pitch + first_column;
        {{ cpu.pack_line("b_pitch") }}
    }
    % endif

    for (long top = first_row; top < end_row; top += TILE_ROWS) {
        const int height = min((long)TILE_ROWS, end_row - top);
        % if product.transpose_a
        const int strip = (top - first_row) / TILE_ROWS % STRIPS;
        if (strip == 0) {
            // Packing several tiles at once uses whole cache lines of a.
            const int count = min((long)STRIPS, (end_row - top + TILE_ROWS - 1) / TILE_ROWS);
            const int whole = clamp((rows - top - 8 + TILE_ROWS) / TILE_ROWS, 0L, (long)count);
            for (int k = 0; k < depth; k++) {
                global const scalar *line = a + (k0 + k) * a_pitch + top;
                {{ cpu.fetch("line + AHEAD * a_pitch", "STRIPS * TILE_ROWS + CACHE_LINE - 1") }}
                for (int s = 0; s < whole; s++) {
                    vstore8(vload8(0, line + s * TILE_ROWS), k, strips[s]);
                }
                for (int s = whole; s < count; s++) {
                    #pragma unroll
                    for (int r = 0; r < TILE_ROWS; r++) {
                        strips[s][k * 8 + r] = line[min((long)s * TILE_ROWS + r, rows - 1 - top)];
                    }
                }
            }
        }
        const scalar *lines = strips[strip];
        % else
        global const scalar *lines[TILE_ROWS];
        #pragma unroll
        for (int r = 0; r < TILE_ROWS; r++) lines[r] = a + (top + min(r, height - 1)) * a_pitch + k0;
        % endif
        // Only sums that take several passes need a place of their own.
        const int slot = end_k - first_k > pass ? top - first_row : 0;
        for (int p = 0; p * PANEL < width; p++) {
            % if not product.transpose_a
            if (p < TILE_ROWS) {
                {{ cpu.fetch("a + (top + TILE_ROWS + p) * a_pitch + k0", "depth") }}
            }
            % endif
            if (k0 + depth == end_k) {
                {{ cpu.fetch_results("top_row + (top + r) * row_step") }}
            }
            const vec *panel = panels[p];
            % call cpu.with_tile()
            {{ cpu.accumulate("depth", "lines[k * 8 + r]" if product.transpose_a else "lines[r][k]", "panel[k * VECTORS + v]") }}
            if (k0 > first_k) {
                {{ cpu.each("tile[r][v] += sums[slot + r][p * VECTORS + v]") }}
            }
            {{ cpu.each("sums[slot + r][p * VECTORS + v] = tile[r][v]") }}
            % endcall
        }
        if (k0 + depth < end_k) continue;
        for (int r = 0; r < height; r++) {
            const long row = top_row + (top + r) * row_step;
            {{ cpu.store_row("sums[slot + r]") | trim }}
        }
    }
}
