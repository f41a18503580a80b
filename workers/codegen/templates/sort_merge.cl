% from "jobs.cl" import each_job with context
% from "sort_ends.cl" import layout, put with context
// Runs merge in pairs. Each job makes one stretch of a merged run; a tie goes to the left.
{{ layout() }}
{{ each_job() }} {
    const {{ index }} pair = job / jobs_a_pair, row = pair / pairs, first = pair % pairs * 2 * run;
    const {{ index }} base = row * length + first, left = total - to + base, right = left + run;
    const {{ index }} lefts = min(min(run, keep), length - first);
    const {{ index }} rights = clamp(length - first - run, ({{ index }})0, min(run, keep));
    const {{ index }} begin = job % jobs_a_pair * stretch, end = min(begin + stretch, min(lefts + rights, keep));
    if (begin < end) {
        // How many of the elements before the stretch come from the left.
        {{ index }} low = max(begin - rights, ({{ index }})0), high = min(begin, lefts);
        while (low < high) {
            const {{ index }} middle = (low + high) / 2;
            if (keys[left + middle] <= keys[right + begin - middle - 1]) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        for ({{ index }} a = low, b = begin - low; a + b < end;) {
            const bool from_left = b == rights || (a < lefts && keys[left + a] <= keys[right + b]);
            const {{ index }} taken = from_left ? left + a : right + b;
            {{ put("to + base", "a + b", "keys[taken]", "places[taken]") }}
            a += from_left;
            b += !from_left;
        }
    }
}
