for ({{ index }} first = {{ first }}; first < end; first += {{ block }} * sharers) {
    const {{ index }} end_block = min(first + {{ block }} * sharers, end);
% for acc in sums
    {{ acc.type() }} {{ acc.block }} = {{ acc.identity() }};
% endfor
    for ({{ index }} place = first; place < end_block; place += sharers) {
        {{ work }}
% for acc in sums
        {{ acc.block }} = {{ acc.combine(acc.block, acc.value) }};
% endfor
    }
% for acc in sums
    {{ acc.collect() }}
% endfor
}
