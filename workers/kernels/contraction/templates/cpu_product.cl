% import "cpu_tile.cl" as cpu with context
% set lanes = tile.lanes
{# The same four elements, chosen from two vectors, in each group of four lanes. #}
{% macro weave(picks) -%}
(vec)({% for base in range(0, lanes, 4) %}{% for vector, lane in picks %}{{ vector }}.s{{ "%x" % (base + lane) }}{{ ", " if not loop.last }}{% endfor %}{{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}
// A work-item owns a block of the result. It packs DEPTH rows of b into panels, which stay in the
// second-level cache, and multiplies them by one tile of a's rows after another.
{{ cpu.declarations() }}
global const scalar *a = {{ a }}, *b = {{ b }};
enum { DEPTH = {{ depth }}, PANELS = {{ panels }} };
const long {{ "rows = %d" % product.rows if product.transpose_a else "inner = %d" % product.inner }}, columns = {{ columns }};

const long first_column = get_global_id(0) * block_columns;
const long first_row = get_global_id(1) * block_rows, end_row = min(first_row + block_rows, rows);
const long matrix = get_global_id(2) / pieces, piece = get_global_id(2) % pieces;
const long first_k = inner * piece / pieces, end_k = inner * (piece + 1) / pieces;
const int width = min(block_columns, columns - first_column);
a += matrix * rows * inner;
b += matrix * inner * columns;

vec panels[PANELS][DEPTH][VECTORS];
vec sums[{{ kept_rows }}][PANELS * VECTORS];
% if product.transpose_a
enum { STRIPS = {{ strips }} };
scalar strips[STRIPS][DEPTH][8];
% endif

for (long k0 = first_k; k0 < end_k; k0 += DEPTH) {
    const int depth = min((long)DEPTH, end_k - k0);
    % if product.transpose_b
    for (int j = 0; j < (width + PANEL - 1) / PANEL * VECTORS; j++) {
        // Lanes past the last column repeat it, and are never stored.
        global const scalar *lines[LANES];
        #pragma unroll
        for (int i = 0; i < LANES; i++) {
            lines[i] = b + min(first_column + j * LANES + i, columns - 1) * inner + k0;
        }
        const int p = j / VECTORS, v = j % VECTORS;
        int k = 0;
        % if lanes >= 4
        for (; k + 4 <= depth; k += 4) {
            // Each group of four lanes holds a 4 x 4 square, which two rounds of shuffles turn.
            % for name in "wxyz"
            % set first = loop.index0
            const vec {{ name }} = (vec)({% for i in range(first, lanes, 4) %}vload4(0, lines[{{ i }}] + k){{ ", " if not loop.last }}{% endfor %});
            % endfor
            % for half in (0, 2)
            % set wx, yz = "wx%d" % half, "yz%d" % half
            const vec {{ wx }} = {{ weave([("w", half), ("x", half), ("w", half + 1), ("x", half + 1)]) }};
            const vec {{ yz }} = {{ weave([("y", half), ("z", half), ("y", half + 1), ("z", half + 1)]) }};
            panels[p][k + {{ half }}][v] = {{ weave([(wx, 0), (wx, 1), (yz, 0), (yz, 1)]) }};
            panels[p][k + {{ half + 1 }}][v] = {{ weave([(wx, 2), (wx, 3), (yz, 2), (yz, 3)]) }};
            % endfor
        }
        % endif
        for (; k < depth; k++) {
            panels[p][k][v] = (vec)({% for i in range(lanes) %}lines[{{ i }}][k]{{ ", " if not loop.last }}{% endfor %});
        }
    }
    % else
    for (int k = 0; k < depth; k++) {
        global const scalar *line = b + (k0 + k) * columns + first_column;
        {{ cpu.pack_line() }}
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
                global const scalar *line = a + (k0 + k) * rows + top;
                for (int s = 0; s < whole; s++) {
                    vstore8(vload8(0, line + s * TILE_ROWS), 0, strips[s][k]);
                }
                for (int s = whole; s < count; s++) {
                    #pragma unroll
                    for (int r = 0; r < TILE_ROWS; r++) {
                        strips[s][k][r] = line[min((long)s * TILE_ROWS + r, rows - 1 - top)];
                    }
                }
            }
        }
        % else
        global const scalar *lines[TILE_ROWS];
        #pragma unroll
        for (int r = 0; r < TILE_ROWS; r++) lines[r] = a + (top + min(r, height - 1)) * inner + k0;
        % endif
        // Only sums that take several passes need a place of their own.
        const int slot = end_k - first_k > DEPTH ? top - first_row : 0;
        for (int p = 0; p * PANEL < width; p++) {
            % call cpu.with_tile()
            #pragma unroll {{ unroll }}
            for (int k = 0; k < depth; k++) {
                {{ cpu.accumulate("strips[strip][k][r]" if product.transpose_a else "lines[r][k]", "panels[p][k][v]") }}
            }
            if (k0 > first_k) {
                {{ cpu.each("tile[r][v] += sums[slot + r][p * VECTORS + v]") }}
            }
            {{ cpu.each("sums[slot + r][p * VECTORS + v] = tile[r][v]") }}
            % endcall
        }
        if (k0 + depth < end_k) continue;
        for (int r = 0; r < height; r++) {
            const long row = matrix * rows + top + r;
            {{ cpu.store_row("sums[slot + r]") | trim }}
        }
    }
}
