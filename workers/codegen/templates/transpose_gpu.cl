// A work-group reads a square along one axis, and writes it along the other.
% for type in tiles
local {{ type }} tile{{ loop.index0 }}[{{ side }}][{{ side + 1 }}];
% endfor
const int fast = get_local_id(0) % {{ side }}, slow = get_local_id(0) / {{ side }};
const {{ index }} square = get_group_id(0), across = (columns + {{ side - 1 }}) / {{ side }}, down = (rows + {{ side - 1 }}) / {{ side }};
const {{ index }} left = square % across * {{ side }}, top = square / across % down * {{ side }}, plane = square / across / down;
{{ where }}
if (top + fast < rows && left + slow < columns) {
    const {{ index }} row = top + fast, column = left + slow;
    {{ reading }}
% for _ in tiles
    tile{{ loop.index0 }}[slow][fast] = value{{ loop.index0 }};
% endfor
}
barrier(CLK_LOCAL_MEM_FENCE);
if (top + slow < rows && left + fast < columns) {
    const {{ index }} row = top + slow, column = left + fast;
    {{ work }}
}
