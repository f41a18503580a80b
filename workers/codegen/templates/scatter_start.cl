% if copies
// A table that is its own result stays as it is.
if (in0 == out0) {
    return;
}
% endif
% if on_cpu
const long begin = id0 * jobs_each, end = min(begin + jobs_each, jobs);
for (long element = begin; element < end; element++) {
% else
for ({{ index }} element = get_global_id(0); element < size; element += get_global_size(0)) {
% endif
    out0[element] = {{ "in0[element]" if copies else 0 }};
}
