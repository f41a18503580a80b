% import "jobs.cl" as each with context
// A panel holds {{ panel }} columns of each row in turn, with zeros past the last column.
global {{ scalar }} *packed = (global {{ scalar }} *)(scratch + start) + {{ "id0" if on_cpu else "get_global_id(0)" }} * jobs_each * {{ run }};
{{ each.each_job() }} {
    % set terms = weight.packing.terms
    const {{ index }} steps = inner / {{ terms }}, line = job / {{ panel // run }}, k = line % steps * {{ terms }};
    const {{ index }} first = line / steps * {{ panel }} + job % {{ panel // run }};
    for (int j = 0; j < {{ run }}; j++) {
        const {{ index }} column = first + j;
        *packed++ = column < columns ? {{ weight.across(weights ~ " + column * inner + k", 1) if is_transposed else weight.across(weights ~ " + k * columns + column", 1, "columns") }} : 0;
    }
}
