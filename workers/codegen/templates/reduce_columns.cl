% set r, start, stop = nest[-1]
% macro each_vector(with_column=false)
{{ "#pragma unroll" if unrolled else "SHORT_LOOP" }}
for (int v = 0; v < {{ vectors }}; v++) {
% if with_column and ragged
    // A ragged end steps back, and does some columns twice.
    const long column = min(first_column + v * {{ width }}, (long){{ columns }} - {{ width }});
% elif with_column
    const long column = first_column + v * {{ width }};
% endif
    {{ caller() }}
}
% endmacro
{{ invariants }}
const long begin = id1 * length_each, end = min(begin + length_each, length);
const long first_item = id0 * items_each, end_item = min(first_item + items_each, items);
for (long item = first_item; item < end_item; item++) {
    const long row = item / {{ tiles }}, first_column = item % {{ tiles }} * {{ vectors * width }};
    {{ where }}
% for acc in sums
    {{ acc.type(width) }} {{ acc.total }}[{{ vectors }}], {{ acc.error }}[{{ vectors }}], {{ acc.block }}[{{ vectors }}];
% endfor
    % call each_vector()
% for acc in sums
        {{ acc.total }}[v] = {{ acc.identity(width) }};
        {{ acc.error }}[v] = 0;
% endfor
    % endcall
% for outer, low, high in nest[:-1]
    for (long {{ outer }} = {{ low }}; {{ outer }} < {{ high }}; {{ outer }}++) {
% endfor
        for (long {{ r }} = {{ start }}; {{ r }} < {{ stop }};) {
            const long end_block = min({{ r }} + {{ block }}, (long){{ stop }});
            % call each_vector()
% for acc in sums
                {{ acc.block }}[v] = {{ acc.identity(width) }};
% endfor
            % endcall
            SHORT_LOOP
            for (; {{ r }} < end_block; {{ r }}++) {
                % call each_vector(true)
                    {{ vector }}
% for acc in sums
                    {{ acc.block }}[v] = {{ acc.combine(acc.block ~ "[v]", acc.value, width) }};
% endfor
                % endcall
            }
            % call each_vector()
% for acc in sums
                {{ acc.collect(width, "[v]") }}
% endfor
            % endcall
        }
% for _ in nest[:-1]
    }
% endfor
    % call each_vector(true)
% for acc in sums
        const {{ acc.type(width) }} {{ acc.result }} = {{ acc.total }}[v];
% endfor
        {{ finish }}
    % endcall
}
