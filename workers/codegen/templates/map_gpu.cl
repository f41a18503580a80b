% set times = " * " ~ width if width > 1 else ""
% if strided
for ({{ index }} element = get_global_id(0){{ times }}; element < elements; element += get_global_size(0){{ times }}) {
% else
const {{ index }} element = get_global_id(0){{ times }};
if (element < elements) {
% endif
    {{ where }}
    {{ work }}
}
