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

{# Moves `a` and `b` to a matrix, and declares how far apart their rows are, and the result's. #}
% macro select(matrix, with_next=False)
% set a_shape = ("inner", "rows") if product.transpose_a else ("rows", "inner")
% set b_shape = ("columns", "inner") if product.transpose_b else ("inner", "columns")
% for name, (height, width), heads in (("a", a_shape, product.heads[0]), ("b", b_shape, product.heads[1]))
% if with_next
const {{ index }} {{ name }}_height = {{ height }}, {{ name }}_width = {{ width }};
global const scalar *next_{{ name }} = {{ name }} + {{ first_row("(%s + 1)" % matrix, height, heads) }} * {{ width }};
% endif
{{ name }} += {{ first_row(matrix, height, heads) }} * {{ width }};
const {{ index }} {{ name }}_pitch = {{ width }} * {{ literal(heads) }};
% endfor
const {{ index }} top_row = {{ first_row(matrix, "rows", product.heads[2]) }}, row_step = {{ literal(product.heads[2]) }};
{%- endmacro %}
