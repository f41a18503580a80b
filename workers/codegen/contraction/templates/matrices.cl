{# Where the matrices of a batched product lie. The rows of `heads` of them may be interleaved. #}

{# Of `rows` and `inner`, the one that is usually the batch is an argument. #}
% macro sizes()
% if product.transpose_a
const {{ index }} rows = {{ sized(product.rows, "rows") }};
% else
const {{ index }} inner = {{ sized(product.inner, "inner") }};
% endif
const {{ index }} columns = {{ sized(columns, "columns") }}, group_columns = columns;
{%- endmacro %}

{# Counts the rows, each of the tensor's last axis, before the first of a matrix of this height. #}
{% macro first_row(matrix, height, heads) -%}
{% if heads == 1 -%}
{{ matrix }} * {{ height }}
{%- else -%}
({{ matrix }} / {{ literal(heads) }} * {{ height }} * {{ literal(heads) }} + {{ matrix }} % {{ literal(heads) }})
{%- endif %}
{%- endmacro %}

{# The names of the height and the width of operand 0 or 1, as it is stored. #}
{% macro shape(operand) -%}
{{ (("rows inner", "inner rows")[product.transpose_a], ("inner columns", "columns inner")[product.transpose_b])[operand] }}
{%- endmacro %}

{# Where a matrix of operand 0 or 1 begins. #}
{% macro offset(matrix, operand) -%}
{% set height, width = shape(operand).split() -%}
{{ first_row(matrix, height, product.heads[operand]) }} * {{ width }}
{%- endmacro %}

{# Moves `a` and `b` to a matrix, and declares how far apart their rows are, and the result's. #}
% macro select(matrix)
% for name in "ab"
{{ name }} += {{ offset(matrix, loop.index0) }};
const {{ index }} {{ name }}_pitch = {{ shape(loop.index0).split()[1] }} * {{ literal(product.heads[loop.index0]) }};
% endfor
const {{ index }} top_row = {{ first_row(matrix, "rows", product.heads[2]) }}, row_step = {{ literal(product.heads[2]) }};
{%- endmacro %}
