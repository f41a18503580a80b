const {{ index }} item = get_global_id(0);
if (item < items) {
% if on_cpu
    const {{ index }} owner = item, first_column = 0, end_column = {{ columns }};
% else
    const {{ index }} owner = item / {{ columns }}, first_column = item % {{ columns }}, end_column = first_column + 1;
% endif
    const {{ index }} begin = owner % parts * rows_each, end = min(begin + rows_each, rows);
    global {{ type() }} *table = out0 + owner / parts * rows * {{ columns }};
% if compensated
    global {{ type() }} *errors = (global {{ type() }} *)scratch + (table - out0);
% endif
    global const {{ type() }} *from = in0 + owner / parts * updates * {{ columns }};
    for ({{ index }} row = begin; row < end; row++) {
        for ({{ index }} column = first_column; column < end_column; column++) {
            table[row * {{ columns }} + column] = 0;
% if compensated
            errors[row * {{ columns }} + column] = 0;
% endif
        }
    }
    for ({{ index }} number = 0; number < updates; number++, from += {{ columns }}) {
        const long row = in1[number];
        if (row >= begin && row < end) {
            global {{ type() }} *to = table + row * {{ columns }};
% if compensated
            global {{ type() }} *lost = errors + row * {{ columns }};
% endif
            {{ index }} column = first_column;
% if on_cpu and 1 < width <= columns
            for (; column + {{ width }} <= end_column; column += {{ width }}) {
                {{ type(width) }} held = vload{{ width }}(0, to + column), update = vload{{ width }}(0, from + column);
% if compensated
                {{ type(width) }} error = vload{{ width }}(0, lost + column);
                add_compensated_{{ type(width) }}(&held, &error, update);
                vstore{{ width }}(held, 0, to + column);
                vstore{{ width }}(error, 0, lost + column);
% else
                vstore{{ width }}({{ add(width) }}, 0, to + column);
% endif
            }
% endif
            for (; column < end_column; column++) {
                {{ type() }} held = to[column], update = from[column];
% if compensated
                {{ type() }} error = lost[column];
                add_compensated_{{ type() }}(&held, &error, update);
                to[column] = held;
                lost[column] = error;
% else
                to[column] = {{ add(1) }};
% endif
            }
        }
    }
}
