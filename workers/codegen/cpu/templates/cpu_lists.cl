{#
  Multiplying by a sparse operand. Each of its lines becomes a list of its non-zero `values` and
  their `places`, and each value scales one row of a dense `panel`, which the first-level cache holds.
#}

{% macro each(statement) %}{{ written_out(statement, v=tile.vectors) }}{% endmacro %}

{# Adds entries `first` to `end` of a list, each times its row of the panel, to `tile`. #}
% macro accumulate(first, end, space="", step="VECTORS")
#pragma unroll 1
for (long entry = {{ first }}; entry < {{ end }}; entry++) {
    const vec value = values[entry];
    {{ space }}const vec *terms = panel + places[entry] * {{ step }};
    {{ each("tile[v] = fma(value, terms[v], tile[v])") }}
}
{%- endmacro %}

{#
  Zero times an infinity or a NaN is NaN, so a skipped term may matter after all. Each vector of a
  panel passes through `watch`, and only where `tainted` then holds are the zeros multiplied too.
#}
% macro watch(vector, flags="flags")
{{ flags }} |= as_{{ mask_type }}{{ tile.lanes }}({{ vector }} - {{ vector }})
{%- endmacro %}

% macro tainted(flags="flags")
({% for lane in range(tile.lanes) %}{{ flags }}.s{{ "%x" % lane }}{{ " | " if not loop.last }}{% endfor %})
{%- endmacro %}
