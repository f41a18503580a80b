// Each row of the result gets a run from each operand in turn, from column `start`.
% if on_cpu
long column = start;
% for n in range(count)
{
    const long elements = rows * run{{ n }}, each = (elements + items - 1) / items;
    const long begin = id0 * each, end = min(begin + each, elements);
    if (begin < end) {
        SELF_copy(in{{ n }}, out0 + column, begin, end, run{{ n }}, pitch);
    }
    column += run{{ n }};
}
% endfor
% else
const {{ index }} row = get_global_id(0) / columns;
{{ index }} column = get_global_id(0) % columns;
if (row < rows) {
    const {{ index }} place = row * pitch + start + column;
% for n in range(count)
    if (column < run{{ n }}) {
        out0[place] = in{{ n }}[row * run{{ n }} + column];
        return;
    }
    column -= run{{ n }};
% endfor
}
% endif
