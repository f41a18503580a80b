{
    {{ invariants }}
% if on_cpu
    for (long row = first_row; row < end_row; row++) {
        {{ row }}
        for (long start = 0; start < {{ columns }}; start += {{ width }}) {
            % if columns % width
            // A ragged end steps back, since nothing that is stored here is read here.
            % endif
            const long column = {{ "min(start, %dL)" % (columns - width) if columns % width else "start" }};
            {{ work }}
        }
    }
% else
    for ({{ index }} at = get_local_id(0); at < (end_row - first_row) * {{ columns }}; at += get_local_size(0)) {
        const {{ index }} row = first_row + at / {{ columns }}, column = at % {{ columns }};
        {{ work }}
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
% endif
}
