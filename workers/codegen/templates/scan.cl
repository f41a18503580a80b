% from "jobs.cl" import each_job with context
{# What has been scanned so far is the pair (a, b). `absorb` takes in the pair (c, d) after it. #}
% macro absorb(n)
% if of == "sum" and floating
add_compensated_{{ type(n) }}(&a, &b, c);
% elif of in ("sum", "product")
a = {{ combined(n) }};
% elif of == "logsumexp"
// The sum is b * exp(a), where a is the largest term so far.
const {{ type(n) }} ratio = a == c ? ({{ type(n) }})1 : exp(-fabs(a - c));
b = a < c ? b * ratio + d : b + d * ratio;
a = a < c ? c : a;
% else
// The recurrence takes y to a * y + b. Nothing comes before the first term.
b = started ? c * b + d : d;
a *= c;
started = true;
% endif
% endmacro
% macro load(n, from)
{% if n > 1 %}vload{{ n }}(0, {{ from }}){% else %}*({{ from }}){% endif %}
{%- endmacro %}
% macro store(n, value, to)
{% if n > 1 %}vstore{{ n }}({{ value }}, 0, {{ to }}){% else %}*({{ to }}) = {{ value }}{% endif %}
{%- endmacro %}
% macro total(n)
{{ {"logsumexp": "a + log(b)", "recurrence": "b"}.get(of, "a") }}
{%- endmacro %}
% macro scan_chunk(n)
{{ type(n) }} a = {{ empty }}, b = 0;
bool started = false;
% if has_totals
const {{ index }} own = above + 2 * (line * chunks + part) * columns + column;
% endif
% if downward and has_totals
if (part > 0) {
    a = {{ load(n, "totals + own") }};
    b = {{ "0" if of == "sum" else load(n, "totals + own + columns") }};
    started = true;
}
% endif
for ({{ index }} step = part * chunk; step < min((part + 1) * chunk, length); step++) {
% if of_totals
    const {{ index }} at = here + 2 * (line * length + step) * columns + column;
    const {{ type(n) }} c = {{ load(n, "totals + at") }}, d = {{ load(n, "totals + at + columns") }};
% else
    const {{ index }} at = (line * length + (reverse ? length - 1 - step : step)) * columns + column;
    const {{ type(n) }} c = {{ load(n, "in0 + at") }}, d = {{ load(n, "in1 + at") if of == "recurrence" else 1 }};
% endif
% if downward and of_totals
    {{ store(n, "a", "totals + at") }};
    {{ store(n, "b", "totals + at + columns") }};
% elif downward and exclusive
    {{ store(n, total(n), "out0 + at") }};
% endif
    {{ absorb(n) }}
% if downward and not of_totals and not exclusive
    {{ store(n, total(n), "out0 + at") }};
% endif
}
% if not downward
{{ store(n, "a", "totals + own") }};
{{ store(n, "b", "totals + own + columns") }};
% endif
% endmacro
% if has_totals
global {{ type(1) }} *const totals = (global {{ type(1) }} *)scratch;
% endif
{{ each_job() }} {
    const {{ index }} blocks = (columns + {{ width - 1 }}) / {{ width }}, part = job / blocks % chunks, line = job / blocks / chunks;
    {{ index }} column = job % blocks * {{ width }};
% if width > 1
    if (column + {{ width }} <= columns) {
        {{ scan_chunk(width) }}
        continue;
    }
    for (; column < columns; column++) {
        {{ scan_chunk(1) }}
    }
% else
    {{ scan_chunk(1) }}
% endif
}
