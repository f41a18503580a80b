{# The register tile, and the other parts that the CPU kernels share. #}

% macro declarations()
typedef {{ scalar }} scalar;
typedef {{ scalar }}{{ tile.lanes }} vec;
enum { LANES = {{ tile.lanes }}, VECTORS = {{ tile.vectors }}, PANEL = LANES * VECTORS, TILE_ROWS = {{ tile.rows }} };
{%- endmacro %}

{# Runs the caller's code on a zeroed tile of HEIGHT rows, the lowest that holds `height`. #}
% macro with_tile()
% if tile.short_rows
if (height > {{ tile.short_rows }}) {
    {{ _zeroed("TILE_ROWS") }}
    {{ caller() | trim }}
} else {
    {{ _zeroed(tile.short_rows) }}
    {{ caller() | trim }}
}
% else
{{ _zeroed("TILE_ROWS") }}
{{ caller() | trim }}
% endif
% endmacro

% macro _zeroed(height)
enum { HEIGHT = {{ height }} };
vec tile[HEIGHT][VECTORS];
{{ each("tile[r][v] = 0") }}
{%- endmacro %}

% macro each(statement)
#pragma unroll
for (int r = 0; r < HEIGHT; r++) {
    #pragma unroll
    for (int v = 0; v < VECTORS; v++) {{ statement }};
}
{%- endmacro %}

{# Adds to the tile the outer product of a column, indexed by r, and a row, indexed by v. #}
% macro accumulate(column, row)
{{ each("tile[r][v] = " ~ multiply_add("(vec)" ~ column, row, "tile[r][v]")) }}
{%- endmacro %}

{# Fills step k of the panels from the `width` values at `line`, padding the last with zeros. #}
% macro pack_line()
% set left = columns % tile.columns
for (int p = 0; p < width / PANEL; p++) {
    #pragma unroll
    for (int v = 0; v < VECTORS; v++) panels[p][k][v] = vload{{ tile.lanes }}(p * VECTORS + v, line);
}
{%- if left %}

if (width % PANEL) {
    const int p = width / PANEL;
    line += p * PANEL;
    % for v in range(tile.vectors)
    % set first = v * tile.lanes
    % if first + tile.lanes <= left
    panels[p][k][{{ v }}] = vload{{ tile.lanes }}({{ v }}, line);
    % else
    panels[p][k][{{ v }}] = (vec)({% for j in range(first, first + tile.lanes) %}{{ "line[%d]" % j if j < left else 0 }}{{ ", " if not loop.last }}{% endfor %});
    % endif
    % endfor
}
{%- endif %}
% endmacro

{# Sends `width` finished sums to `row` of the result, from `first_column` on. #}
% macro store_row(sums)
% if columns >= tile.lanes
for (int v = 0; v < width / LANES; v++) {
    const long column = first_column + v * LANES;
    {{ store(sums ~ "[v]", tile.lanes) }}
}
% endif
% if columns % tile.lanes
for (int j = width / LANES * LANES; j < width; j++) {
    const long column = first_column + j;
    {{ store("((scalar *)" ~ sums ~ ")[j]", 1) }}
}
% endif
% endmacro
