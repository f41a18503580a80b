% for type, name in arrays
{{ type }} {{ name }}[{{ capacity }}];
% endfor
const long first_item = id0 * items_each, end_item = min(first_item + items_each, items);
for (long item = first_item; item < end_item; item++) {
    {{ where }}
% for pass in passes
    {{ pass }}
% endfor
    {{ finish }}
}
