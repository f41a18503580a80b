// Each run of the operand goes to one row of the result, from column `start`.
% if on_cpu
const long begin = get_global_id(0) * elements_each, end = min(begin + elements_each, elements);
for (long row = begin / run; row * run < end; row++) {
    const long shift = start + row * (pitch - run), end_run = min((row + 1) * run, end);
    for (long element = max(row * run, begin); element < end_run; element++) {
        out0[element + shift] = in0[element];
    }
}
% else
const {{ index }} element = get_global_id(0);
if (element < elements) {
    out0[start + element / run * pitch + element % run] = in0[element];
}
% endif
