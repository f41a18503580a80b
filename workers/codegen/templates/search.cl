% from "jobs.cl" import each_job with context
{{ each_job() }} {
    global const {{ type }} *const row = in0 + job / values * length;
    const {{ key }} wanted = sort_key_{{ type }}(in1[job]);
    {{ index }} low = 0, left = length;
    for (; left > 1; left -= left / 2) {
        low += sort_key_{{ type }}(row[low + left / 2 - 1]) {{ before }} wanted ? left / 2 : 0;
    }
    out0[job] = low + (sort_key_{{ type }}(row[low]) {{ before }} wanted);
}
