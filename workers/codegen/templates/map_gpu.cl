% if strided
for ({{ index }} element = get_global_id(0); element < elements; element += get_global_size(0)) {
% else
const {{ index }} element = get_global_id(0);
if (element < elements) {
% endif
    {{ where }}
    {{ work }}
}
