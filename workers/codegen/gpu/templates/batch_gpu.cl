% for name, type, _ in pointers
global {{ type }} *{{ name }};
% endfor
int group = get_group_id(0), elements;
% for member in range(members)
% if loop.last
} else {
% else
{{ "} else " if member }}if (group < end{{ member }}) {
% endif
% if member
    group -= end{{ member - 1 }};
% endif
    elements = elements{{ member }};
    {% for name, _, own in pointers %}{{ name }} = {{ own[member] }}; {% endfor +%}
% endfor
}
const int element = (group * {{ threads }} + get_local_id(0)) * {{ width }};
if (element < elements) {
    {{ work }}
}
