% import "cpu_tile.cl" as cpu with context
% set matrix_operand, vector_operand = (left, right) if columns == 1 else (right, left)
% set value, weight = matrix_operand.along, vector_operand.along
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
global const {{ matrix_operand.element }} *values = {{ a if columns == 1 else b }} + matrix * length * inner;
global const {{ vector_operand.element }} *weights = {{ b if columns == 1 else a }} + matrix * inner;

% if along_inner
// The lines are read as LINES streams that lie far apart, each of which memory fetches ahead.
const long apart = (count + LINES - 1) / LINES;
for (long top = first; top < first + apart; top++) {
    // Lines past the last repeat it, and are never stored.
    global const {{ matrix_operand.element }} *lines[LINES];
    vec totals[LINES];
    #pragma unroll
    for (int i = 0; i < LINES; i++) lines[i] = values + min(top + i * apart, length - 1) * inner, totals[i] = 0;

    const long whole = end_k - (end_k - first_k) % LANES;
    for (long k0 = first_k; k0 < whole; k0 += DEPTH * LANES) {
        vec sums[LINES] = {0};
        for (long k = k0; k < min(k0 + DEPTH * LANES, whole); k += LANES) {
            #pragma unroll
            for (int i = 0; i < LINES; i++) {
                sums[i] = {{ multiply_add(value("lines[i] + k", lanes), weight("weights + k", lanes), "sums[i]") }};
            }
        }
        #pragma unroll
        for (int i = 0; i < LINES; i++) totals[i] += sums[i];
    }
    for (int i = 0; i < LINES && top + i * apart < first + count; i++) {
        vec total = totals[i];
        for (long k = whole; k < end_k; k++) {
            total.s0 = {{ multiply_add("(vec)" ~ value("values + (top + i * apart) * inner + k", 1), "(vec)" ~ weight("weights + k", 1), "total") }}.s0;
        }
        const scalar sum = {% for lane in range(lanes) %}total.s{{ "%x" % lane }}{{ " + " if not loop.last }}{% endfor %};
        {{ store_one("top + i * apart", "sum", 1) }}
    }
}
% else
% set over = length % lanes
enum { VECTORS = {{ vectors }} };
const int whole = count / LANES, vectors = (count + LANES - 1) / LANES;
vec sums[VECTORS], totals[VECTORS];
for (int v = 0; v < vectors; v++) sums[v] = totals[v] = 0;

// The rows are read as LINES streams that lie far apart, each of which memory fetches ahead.
const long apart = (end_k - first_k) / LINES;
% for lines, first_row, rows in (("LINES", "first_k", "apart"), (1, "first_k + LINES * apart", "(end_k - first_k) % LINES"))
for (long k0 = {{ first_row }}, last_k = k0 + {{ rows }}; k0 < last_k; k0 += DEPTH / LINES) {
    for (long k = k0; k < min(k0 + DEPTH / LINES, last_k); k++) {
        global const {{ matrix_operand.element }} *line = values + k * length + first;
        vec factors[LINES];
        #pragma unroll
        for (int i = 0; i < {{ lines }}; i++) factors[i] = {{ weight("weights + k + i * apart", 1) }};
        for (int v = 0; v < whole; v++) {
            #pragma unroll
            for (int i = 0; i < {{ lines }}; i++) {
                sums[v] = {{ multiply_add(value("line + i * apart * length + v * LANES", lanes), "factors[i]", "sums[v]") }};
            }
        }
        % if any_length or over
        if (whole < vectors) {
            #pragma unroll
            for (int i = 0; i < {{ lines }}; i++) {
                global const {{ matrix_operand.element }} *last = line + i * apart * length + whole * LANES;
                % if any_length
                const vec rest = (vec)({% for lane in range(lanes) %}{{ value("last + min(%dL, count %% LANES - 1)" % lane, 1) }}{{ ", " if not loop.last }}{% endfor %});
                % else
                const vec rest = {{ cpu.padded("last", 0, over, lanes, matrix_operand) }};
                % endif
                sums[whole] = {{ multiply_add("rest", "factors[i]", "sums[whole]") }};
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
