local {{ acc.type() }} totals[{{ size }}];
% include "reduce_layout.cl"
{{ acc.type() }} total = {{ acc.identity() }}{{ ", error = 0" if acc.compensated }};
if (item < results) {
    {{ invariants }}
    for ({{ index }} first = begin + sharer; first < end; first += {{ block }} * sharers) {
        const {{ index }} end_block = min(first + {{ block }} * sharers, end);
        {{ acc.type() }} block = {{ acc.identity() }};
        for ({{ index }} place = first; place < end_block; place += sharers) {
            {{ element }}
            block = {{ acc.combine("block", "value") }};
        }
        {{ acc.collect("total", "error", "block") }}
    }
}
totals[thread] = total;
barrier(CLK_LOCAL_MEM_FENCE);
for (int active = {{ size // 2 }}; active > 0; active /= 2) {
    if (active < sharers && sharer < active) {
        const {{ acc.type() }} mine = totals[thread], other = totals[thread + active * apart];
        totals[thread] = {{ acc.combine("mine", "other") }};
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
if (sharer == 0 && item < results) {
    const {{ acc.type() }} result = totals[thread];
    {{ finish }}
}
