% from "jobs.cl" import each_job with context
% from "scatter_columns.cl" import over_columns, load, store, absorb, split_job with context
global const {{ key }} *const all_keys = (global const {{ key }} *)scratch;
global const int *const all_places = (global const int *)(all_keys + 2 * total);
% if bundle
global {{ type(1) }} *const all_bundles = (global {{ type(1) }} *)(all_places + 2 * total);
% endif
{{ each_job() }} {
    {{ split_job() }}
% if makes_bundles
    // Where a whole bundle of sorted updates is for one row, combine them now.
    const {{ index }} table = task / (updates / {{ bundle }}), first = task % (updates / {{ bundle }}) * {{ bundle }};
% else
    // The first of the sorted updates for a row applies them all, in their order.
    const {{ index }} table = task / updates, first = task % updates;
% endif
    const {{ index }} list = table / tables_a_list * updates;
    global const {{ key }} *const keys = all_keys + list;
    global const int *const places = all_places + list;
    global const {{ type(1) }} *const from = {{ given }} + table * updates * {{ columns }};
% if bundle
    global {{ type(1) }} *const bundles = all_bundles + table * (updates / {{ bundle }}) * {{ columns }};
% endif
    const {{ key }} mine = keys[first];
% if makes_bundles
    if (keys[first + {{ bundle - 1 }}] == mine) {
        {{ type(1) }} held = from[places[first] * {{ columns }} + column], error = 0;
        for ({{ index }} at = first + 1; at < first + {{ bundle }}; at++) {
            const {{ type(1) }} update = from[places[at] * {{ columns }} + column];
            {{ absorb(1) }};
        }
        bundles[first / {{ bundle }} * {{ columns }} + column] = held;
    }
% else
    const ulong row = (ulong){{ indices }}[list + places[first]] - start;
    if (row < (ulong)rows && (first == 0 || keys[first - 1] != mine)) {
        global {{ type(1) }} *const to = out0 + (table * rows + row) * {{ columns }};
% call(n) over_columns()
        {{ type(n) }} held = {{ load(n, "to") }}, error = 0;
        for ({{ index }} at = first; at < updates && keys[at] == mine; at++) {
            {{ type(n) }} update = {{ load(n, "from + places[at] * " ~ columns) }};
% if bundle
            if (at % {{ bundle }} == 0 && at + {{ bundle }} <= updates && keys[at + {{ bundle - 1 }}] == mine) {
                update = bundles[at / {{ bundle }} * {{ columns }} + column];
                at += {{ bundle - 1 }};
            }
% endif
            {{ absorb(n) }};
        }
        {{ store(n, "held", "to") }};
% endcall
    }
% endif
}
