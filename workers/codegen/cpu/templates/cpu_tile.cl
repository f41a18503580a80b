{# The register tile, and the other parts that the CPU kernels share. #}

% macro declarations()
typedef {{ scalar }} scalar;
typedef {{ scalar }}{{ tile.lanes }} vec;
enum { LANES = {{ tile.lanes }}, VECTORS = {{ tile.vectors }}, PANEL = LANES * VECTORS, TILE_ROWS = {{ tile.rows }} };
// Packing asks for each line of its operand AHEAD lines early.
enum { CACHE_LINE = 64 / sizeof(scalar), AHEAD = 8 };
{%- endmacro %}

{# Runs the caller's code on a zeroed tile, the lowest that holds `height`, and tells it the rows. #}
% macro with_tile()
% if tile.short_rows
if (height > {{ tile.short_rows }}) {
    {{ zeroed() }}
    {{ caller(tile.rows) | trim }}
} else {
    {{ zeroed(tile.short_rows) }}
    {{ caller(tile.short_rows) | trim }}
}
% else
{{ zeroed() }}
{{ caller(tile.rows) | trim }}
% endif
% endmacro

% macro zeroed(rows=tile.rows)
vec tile[{{ rows }}][VECTORS];
{{ each("tile[r][v] = 0", rows) }}
{%- endmacro %}

{% macro each(statement, rows=tile.rows) %}{{ written_out(statement, r=rows, v=tile.vectors) }}{% endmacro %}

{#
  For each k below `count`, adds to the tile the outer product of a column, indexed by r, and a row,
  indexed by v. It is unrolled by hand because Intel's compiler ignores a count in the pragma.
#}
% macro accumulate(count, column, row, rows=tile.rows, unrolled=True)
% set step = each("tile[r][v] = " ~ multiply_add("(vec)" ~ column, row, "tile[r][v]"), rows)
long done = 0;
% if unrolled
#pragma unroll 1
for (; done + 4 <= {{ count }}; done += 4) {
    #pragma unroll
    for (int u = 0; u < 4; u++) {
        const long k = done + u;
        {{ step }}
    }
}
% endif
#pragma unroll 1
for (long k = done; k < {{ count }}; k++) {
    {{ step }}
}
{%- endmacro %}

{# The same for a count that is known. Short loops are written out. #}
% macro accumulate_fixed(count, column, row)
% if count <= 12
#pragma unroll
for (int k = 0; k < {{ count }}; k++) {
    {{ each("tile[r][v] = " ~ multiply_add("(vec)" ~ column, row, "tile[r][v]")) }}
}
% else
{{ accumulate(count, column, row) }}
% endif
% endmacro

{# A vector of values[first] onwards, with zeros from values[end] on. #}
{% macro padded(values, first, end, lanes, operand=none, pitch="1", where="") -%}
(vec)({% for j in range(first, first + lanes) %}{{ _across(operand, "%s + %d" % (values, j), 1, pitch, where) if j < end else 0 }}{{ ", " if not loop.last }}{% endfor %})
{%- endmacro %}

{# Asks for `count` values that will be read soon. They need not exist. #}
% macro fetch(values, count, operand=none)
for (int j = 0; j < {{ count }}; j += {{ operand.cache_line if operand else "CACHE_LINE" }}) PREFETCH({{ values }} + j);
{%- endmacro %}

{# Asks for what the epilogue will read and write for panel p of a row, while its sums are made. #}
% macro fetch_results(row)
% if result_buffers
#pragma unroll
for (int r = 0; r < TILE_ROWS; r++) {
    const long at = ({{ row }}) * columns + first_column + p * PANEL;
    % for buffer in result_buffers
    % for column in range(0, tile.columns, 64 // itemsize)
    PREFETCH({{ buffer }} + at{{ " + %d" % column if column }});
    % endfor
    % endfor
}
% endif
% endmacro

{#
  Fills step k of the panels from the `width` values at `line`, padding the last with zeros.
  The macros that take an `operand` read through it (see packing.py), or else read plain scalars.
  A pair's second terms are a `pitch` further on, and exist only if `where` holds.
#}
% macro pack_line(pitch="columns", operand=none, where="")
% set left = group_columns % tile.columns
% set terms = operand.packing.terms if operand else 1
% for term in range(terms)
{{ fetch("line + %s * %s" % ("AHEAD" if terms == 1 else "(2 * AHEAD + %d)" % term, pitch), "width", operand) }}
% endfor
for (int p = 0; p < width / PANEL; p++) {
    #pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        panels[p][k * VECTORS + v] = {{ _across(operand, "line + p * PANEL + v * LANES", tile.lanes, pitch, where) }};
    }
}
{%- if sizes_vary %}

if (width % PANEL) {
    {{ "global " if in_scratch is defined }}scalar *last = ({{ "global " if in_scratch is defined }}scalar *)(panels[width / PANEL] + k * VECTORS);
    line += width / PANEL * PANEL;
    SHORT_LOOP
    for (int j = 0; j < PANEL; j++) last[j] = j < width % PANEL ? {{ _across(operand, "line + j", 1, pitch, where) }} : 0;
}
{%- elif left %}

if (width % PANEL) {
    const int p = width / PANEL;
    line += p * PANEL;
    % for v in range(tile.vectors)
    % set first = v * tile.lanes
    % if first + tile.lanes <= left
    panels[p][k * VECTORS + {{ v }}] = {{ _across(operand, "line + %d" % first, tile.lanes, pitch, where) }};
    % else
    panels[p][k * VECTORS + {{ v }}] = {{ padded("line", first, left, tile.lanes, operand, pitch, where) }};
    % endif
    % endfor
}
{%- endif %}
% endmacro

{% macro _across(operand, pointer, count, pitch, where) -%}
{{ operand.across(pointer, count, pitch, where) if operand else "vload%d(0, %s)" % (count, pointer) if count > 1 else "*(%s)" % pointer }}
{%- endmacro %}

{#
  Fills `depth` steps of the panels from b[column][k0 + k], for `width` columns. The first `whole`
  of those steps have all their terms.
#}
% macro pack_transposed(pitch="inner", operand=none, whole="depth")
% set lanes = tile.lanes
% set each_step = " * 2" if operand and operand.packing.terms == 2 else ""
for (int j = 0; j < (width + PANEL - 1) / PANEL * VECTORS; j++) {
    // Lanes past the last column repeat it, and are never stored.
    global const {{ operand.element if operand else "scalar" }} *lines[LANES];
    #pragma unroll
    for (int i = 0; i < LANES; i++) {
        lines[i] = b + min(first_column + j * LANES + i, group_columns - 1) * {{ pitch }} + k0{{ each_step }};
    }
    const int p = j / VECTORS, v = j % VECTORS;
    int k = 0;
    % if lanes >= 4
    for (; k + 4 <= {{ whole }}; k += 4) {
        // Four rounds ask for one cache line of each of the next columns.
        #pragma unroll
        for (int i = 0; i < LANES; i += 4) PREFETCH(lines[0] + (LANES + i + k / 4 % 4) * {{ pitch }} + k{{ each_step }});
        {{ transpose("lines[%d] + k" ~ each_step, "panels[p][(k + %d) * VECTORS + v]", operand) }}
    }
    % endif
    SHORT_LOOP
    for (; k < depth; k++) {
        panels[p][k * VECTORS + v] = (vec)({% for i in range(lanes) %}{{ _across(operand, "lines[%d] + k%s" % (i, each_step), 1, "1", "k < " ~ whole if whole != "depth" else "") }}{{ ", " if not loop.last }}{% endfor %});
    }
}
% endmacro

{# Transposes LANES runs of four values into four vectors. Both arguments take a number for their %d. #}
% macro transpose(run, vector, operand=none)
// Each group of four lanes holds a 4 x 4 square, which two rounds of shuffles transpose.
% for name in "wxyz"
% set first = loop.index0
const vec {{ name }} = (vec)({% for i in range(first, tile.lanes, 4) %}{{ operand.along(run % i, 4) if operand else "vload4(0, %s)" % (run % i) }}{{ ", " if not loop.last }}{% endfor %});
% endfor
% for half in (0, 2)
% set wx, yz = "wx%d" % half, "yz%d" % half
const vec {{ wx }} = {{ _weave([("w", half), ("x", half), ("w", half + 1), ("x", half + 1)]) }};
const vec {{ yz }} = {{ _weave([("y", half), ("z", half), ("y", half + 1), ("z", half + 1)]) }};
{{ vector % half }} = {{ _weave([(wx, 0), (wx, 1), (yz, 0), (yz, 1)]) }};
{{ vector % (half + 1) }} = {{ _weave([(wx, 2), (wx, 3), (yz, 2), (yz, 3)]) }};
% endfor
% endmacro

{# The same four elements, chosen from two vectors, in each group of four lanes. #}
{% macro _weave(picks) -%}
{% if is_clang -%}
{# From a list of lanes, it would load many of them singly. #}
{% set first, second = picks | map("first") | unique | list %}
__builtin_shufflevector({{ first }}, {{ second }}{% for base in range(0, tile.lanes, 4) %}{% for vector, lane in picks %}, {{ base + lane + (tile.lanes if vector == second else 0) }}{% endfor %}{% endfor %})
{%- else -%}
(vec)({% for base in range(0, tile.lanes, 4) %}{% for vector, lane in picks %}{{ vector }}.s{{ "%x" % (base + lane) }}{{ ", " if not loop.last }}{% endfor %}{{ ", " if not loop.last }}{% endfor %})
{%- endif %}
{%- endmacro %}

{# Sends `width` finished sums to `row` of the result, from `first_column` on. #}
% macro store_row(sums)
% if sizes_vary or group_columns >= tile.lanes
for (int v = 0; v < width / LANES; v++) {
    const long column = first_column + v * LANES;
    {{ store(sums ~ "[v]", tile.lanes) }}
}
% endif
% if is_ragged(tile.lanes)
SHORT_LOOP
for (int j = width / LANES * LANES; j < width; j++) {
    const long column = first_column + j;
    {{ store("((scalar *)" ~ sums ~ ")[j]", 1) }}
}
% endif
% endmacro
