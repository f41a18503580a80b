% import "cpu_tile.cl" as cpu with context
{# Stores the sum at `position` of a result that is one row or one column. #}
% macro store_one(position, sum, width)
% if columns == 1
const long row = matrix * length + {{ position }}, column = 0;
% else
const long row = matrix, column = {{ position }};
% endif
{{ store(sum, width) }}
{%- endmacro %}
// A matrix times a vector. Each value is used once, so the matrix is read as it lies, unpacked.
// A work-item owns some of the results, and adds their terms DEPTH at a time.
typedef {{ scalar }} scalar;
typedef {{ scalar }}{{ lanes }} vec;
enum { LANES = {{ lanes }}, DEPTH = {{ depth }}, LINES = 4 };
const long {{ "inner" if along_inner else "length" }} = {{ sized(inner if along_inner else length, "side") }}, columns = {{ 1 if columns == 1 else sized(columns, "columns") }};

const long first = id0 * block, count = min(block, length - first);
const long matrix = id1, split = id2;
const long first_k = inner * split / splits, end_k = inner * (split + 1) / splits;
global const scalar *values = {{ a if columns == 1 else b }} + matrix * length * inner;
global const scalar *weights = {{ b if columns == 1 else a }} + matrix * inner;

% if along_inner
// The lines are read as LINES streams that lie far apart, each of which memory fetches ahead.
const long apart = (count + LINES - 1) / LINES;
for (long top = first; top < first + apart; top++) {
    // Lines past the last repeat it, and are never stored.
    global const scalar *lines[LINES];
    vec totals[LINES];
    #pragma unroll
    for (int i = 0; i < LINES; i++) lines[i] = values + min(top + i * apart, length - 1) * inner, totals[i] = 0;

    const long whole = end_k - (end_k - first_k) % LANES;
    for (long k0 = first_k; k0 < whole; k0 += DEPTH * LANES) {
        vec sums[LINES] = {0};
        for (long k = k0; k < min(k0 + DEPTH * LANES, whole); k += LANES) {
            #pragma unroll
            for (int i = 0; i < LINES; i++) {
                sums[i] = {{ multiply_add("vload%d(0, lines[i] + k)" % lanes, "vload%d(0, weights + k)" % lanes, "sums[i]") }};
            }
        }
        #pragma unroll
        for (int i = 0; i < LINES; i++) totals[i] += sums[i];
    }
    for (int i = 0; i < LINES && top + i * apart < first + count; i++) {
        vec total = totals[i];
        for (long k = whole; k < end_k; k++) {
            total.s0 = {{ multiply_add("(vec)values[(top + i * apart) * inner + k]", "(vec)weights[k]", "total") }}.s0;
        }
        const scalar sum = {% for lane in range(lanes) %}total.s{{ "%x" % lane }}{{ " + " if not loop.last }}{% endfor %};
        {{ store_one("top + i * apart", "sum", 1) }}
    }
}
% else
% set left = length % lanes
enum { VECTORS = {{ vectors }} };
const int whole = count / LANES, vectors = (count + LANES - 1) / LANES;
vec sums[VECTORS], totals[VECTORS];
for (int v = 0; v < vectors; v++) sums[v] = totals[v] = 0;

// The rows are read as LINES streams that lie far apart, each of which memory fetches ahead.
const long apart = (end_k - first_k) / LINES;
% for lines, first_row, rows in (("LINES", "first_k", "apart"), (1, "first_k + LINES * apart", "(end_k - first_k) % LINES"))
for (long k0 = {{ first_row }}, last_k = k0 + {{ rows }}; k0 < last_k; k0 += DEPTH / LINES) {
    for (long k = k0; k < min(k0 + DEPTH / LINES, last_k); k++) {
        global const scalar *line = values + k * length + first;
        for (int v = 0; v < whole; v++) {
            #pragma unroll
            for (int i = 0; i < {{ lines }}; i++) {
                sums[v] = {{ multiply_add("vload%d(v, line + i * apart * length)" % lanes, "(vec)weights[k + i * apart]", "sums[v]") }};
            }
        }
        % if any_length or left
        if (whole < vectors) {
            #pragma unroll
            for (int i = 0; i < {{ lines }}; i++) {
                global const scalar *last = line + i * apart * length + whole * LANES;
                % if any_length
                const vec rest = (vec)({% for lane in range(lanes) %}last[min({{ lane }}L, count % LANES - 1)]{{ ", " if not loop.last }}{% endfor %});
                % else
                const vec rest = {{ cpu.padded("last", 0, left, lanes) }};
                % endif
                sums[whole] = {{ multiply_add("rest", "(vec)weights[k + i * apart]", "sums[whole]") }};
            }
        }
        % endif
    }
    for (int v = 0; v < vectors; v++) totals[v] += sums[v], sums[v] = 0;
}
% endfor
% set has_vectors = columns > 1 if any_length else columns >= lanes
% if has_vectors
for (int v = 0; v < whole; v++) {
    {{ store_one("first + v * LANES", "totals[v]", lanes) }}
}
% endif
for (int j = {{ "whole * LANES" if has_vectors else 0 }}; j < count; j++) {
    {{ store_one("first + j", "((scalar *)totals)[j]", 1) }}
}
% endif
