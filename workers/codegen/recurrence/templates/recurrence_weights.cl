% import "jobs.cl" as each with context
// A panel holds {{ panel }} columns of each row in turn, with zeros past the last column.
global {{ scalar }} *packed = (global {{ scalar }} *)(scratch + start) + {{ "id0" if on_cpu else "get_global_id(0)" }} * jobs_each * {{ run }};
{{ each.each_job() }} {
    const {{ index }} line = job / {{ panel // run }}, k = line % inner;
    const {{ index }} first = line / inner * {{ panel }} + job % {{ panel // run }};
    for (int j = 0; j < {{ run }}; j++) {
        const {{ index }} column = first + j;
        *packed++ = column < columns ? {{ weight("column * inner + k" if is_transposed else "k * columns + column") }} : 0;
    }
}
