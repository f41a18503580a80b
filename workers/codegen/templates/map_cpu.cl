{{ invariants }}
% if columns
const long begin = 0, end = {{ columns }};
% else
const long begin = id0 * columns_each, end = min(begin + columns_each, columns);
% endif
% if has_rows
const long first_row = id1 * rows_each, end_row = min(first_row + rows_each, rows);
for (long row = first_row; row < end_row; row++) {
% endif
    {{ row }}
% if last
    // A ragged end steps back. It is computed first and stored last, as an output may be an input.
    const long last_column = end - {{ width }};
    {{ last[0] }}
% endif
    long column = begin;
    for (; column + {{ width }} <= end; column += {{ width }}) {
        {{ vector }}
    }
% if last
    {{ last[1] }}
% elif scalar
    SHORT_LOOP
    for (; column < end; column++) {
        {{ scalar }}
    }
% endif
% if has_rows
}
% endif
