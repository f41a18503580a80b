% macro logged(statements)
global uchar *const entry = own_log + {{ cell_bytes }} + (++reached & 1) * {{ entry_bytes }};
if (__builtin_expect(reached > counted, 1)) {
    {{ statements.compute }}
    {{ statements.log }}
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    *(volatile global long *)own_log = reached;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    {{ statements.store }}
} else if (reached == counted) {
    {{ statements.redo }}
}
{%- endmacro %}
{{ invariants }}
const long item = (long){{ part }} * {{ division.items }} + id0, items = {{ division.parts * division.items }};
global uchar *const own_log = scratch + item * {{ log_bytes }};
const long counted = *(global long *)own_log, end_job = jobs * (item + 1) / items;
long reached = 0;
for (long job = jobs * item / items; job < end_job; job++) {
    const long begin = job % across * columns_each, end = min(begin + columns_each, columns);
    const long first_row = job / across * rows_each, end_row = min(first_row + rows_each, rows);
    for (long row = first_row; row < end_row; row++) {
        {{ row }}
        long column = begin;
        for (; column + {{ width }} <= end; column += {{ width }}) {
            {{ logged(vector) }}
        }
% if scalar
        SHORT_LOOP
        for (; column < end; column++) {
            {{ logged(scalar) }}
        }
% endif
    }
}
