% from "jobs.cl" import each_job with context
% from "scatter_columns.cl" import over_columns, load, store, absorb, split_job with context
// Each job owns some rows of one table, and reads every index.
{{ each_job() }} {
    {{ split_job() }}
    const {{ index }} table = task / parts, begin = task % parts * rows_each, end = min(begin + rows_each, rows);
    global const {{ index_type }} *const indices = {{ indices }} + table / tables_a_list * updates;
    global const {{ type(1) }} *from = {{ given }} + table * updates * {{ columns }};
% if compensated
    global {{ type(1) }} *const errors = (global {{ type(1) }} *)scratch + table * rows * {{ columns }};
    for (long element = begin * {{ columns }}; element < end * {{ columns }}; element++) {
        errors[element] = 0;
    }
% endif
    for ({{ index }} number = 0; number < updates; number++, from += {{ columns }}) {
        const ulong row = (ulong)indices[number] - start;
        if (row - begin < (ulong)(end - begin)) {
            global {{ type(1) }} *const to = out0 + (table * rows + row) * {{ columns }};
% if compensated
            global {{ type(1) }} *const lost = errors + row * {{ columns }};
% endif
% call(n) over_columns()
            {{ type(n) }} held = {{ load(n, "to") }}, update = {{ load(n, "from") }};
% if compensated
            {{ type(n) }} error = {{ load(n, "lost") }};
% endif
            {{ absorb(n) }};
            {{ store(n, "held", "to") }};
% if compensated
            {{ store(n, "error", "lost") }};
% endif
% endcall
        }
    }
}
