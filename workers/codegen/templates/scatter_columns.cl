{# Calls its block for a job's columns: on a CPU all of them, in vectors, and on a GPU one. #}
% macro over_columns()
% if on_cpu
{{ index }} column = 0;
% if width > 1
for (; column + {{ width }} <= {{ columns }}; column += {{ width }}) {
{{ caller(width) }}
}
% endif
SHORT_LOOP
for (; column < {{ columns }}; column++) {
{{ caller(1) }}
}
% else
{{ caller(1) }}
% endif
% endmacro
% macro load(n, from)
{% if n > 1 %}vload{{ n }}(0, {{ from }} + column){% else %}({{ from }})[column]{% endif %}
{%- endmacro %}
% macro store(n, value, to)
{% if n > 1 %}vstore{{ n }}({{ value }}, 0, {{ to }} + column){% else %}({{ to }})[column] = {{ value }}{% endif %}
{%- endmacro %}
% macro absorb(n)
{% if compensated %}add_compensated_{{ type(n) }}(&held, &error, update){% else %}held = {{ combined(n) }}{% endif %}
{%- endmacro %}
% macro split_job()
% if on_cpu
const long task = job;
% else
const {{ index }} task = job / {{ columns }}, column = job % {{ columns }};
% endif
% endmacro
