% from "jobs.cl" import each_job with context
% from "sort_ends.cl" import layout, put with context
// Each element finds its place in its run by counting. Neighbours read the same elements.
{{ layout() }}
{{ each_job() }} {
    const {{ index }} row = job / length, place = job % length, first = place - place % run;
    const {{ key }} mine = sort_key_{{ type }}(in0[job]) ^ flip;
    {{ index }} rank = 0;
    for ({{ index }} other = first; other < min(first + run, length); other++) {
        const {{ key }} its = sort_key_{{ type }}(in0[row * length + other]) ^ flip;
        rank += its < mine || (its == mine && other < place);
    }
    if (rank < keep) {
        {{ put("to + row * length + first", "rank", "mine", "place") }}
    }
}
