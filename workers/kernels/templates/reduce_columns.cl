% set r, start, stop = nest[-1]
% macro each_vector(with_column=false)
#pragma unroll
for (int v = 0; v < {{ vectors }}; v++) {
% if with_column and tiles * vectors * width == columns
    const long column = first_column + v * {{ width }};
% elif with_column
    // A ragged end steps back, and does some columns twice.
    const long column = min(first_column + v * {{ width }}, {{ columns - width }}L);
% endif
    {{ caller() }}
}
% endmacro
{{ invariants }}
const long begin = get_global_id(1) * length_each, end = min(begin + length_each, length);
const long first_item = get_global_id(0) * items_each, end_item = min(first_item + items_each, items);
for (long item = first_item; item < end_item; item++) {
    const long row = item / {{ tiles }}, first_column = item % {{ tiles }} * {{ vectors * width }};
    {{ where }}
    {{ acc.type(width) }} total[{{ vectors }}], error[{{ vectors }}], block[{{ vectors }}];
    % call each_vector()
        total[v] = {{ acc.identity(width) }};
        error[v] = 0;
    % endcall
% for outer, low, high in nest[:-1]
    for (long {{ outer }} = {{ low }}; {{ outer }} < {{ high }}; {{ outer }}++) {
% endfor
        for (long {{ r }} = {{ start }}; {{ r }} < {{ stop }};) {
            const long end_block = min({{ r }} + {{ block }}, (long){{ stop }});
            % call each_vector()
                block[v] = {{ acc.identity(width) }};
            % endcall
            for (; {{ r }} < end_block; {{ r }}++) {
                % call each_vector(true)
                    {{ vector }}
                    block[v] = {{ acc.combine("block[v]", "value", width) }};
                % endcall
            }
            % call each_vector()
                {{ acc.collect("total[v]", "error[v]", "block[v]", width) }}
            % endcall
        }
% for _ in nest[:-1]
    }
% endfor
    % call each_vector(true)
        const {{ acc.type(width) }} result = total[v];
        {{ finish }}
    % endcall
}
