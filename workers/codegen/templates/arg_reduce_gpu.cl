% set acc = sums[0]
% macro consider()
% if acc.type() in ("float", "double")
// NaN beats any number, and the earlier of two equals wins.
const bool tied = value == best || (isnan(value) && isnan(best));
if (tied ? place < winner : value {{ beats }} best || isnan(value)) {
% else
if (value == best ? place < winner : value {{ beats }} best) {
% endif
    best = value;
    winner = place;
}
% endmacro
local {{ acc.type() }} bests[{{ size }}];
local {{ index }} winners[{{ size }}];
% include "reduce_layout.cl"
{{ acc.type() }} best = {{ acc.identity() }};
{{ index }} winner = length;
if (item < results) {
    {{ invariants }}
    for ({{ index }} place = begin + sharer; place < end; place += sharers) {
        {{ work }}
        const {{ acc.type() }} value = {{ acc.value }};
        {{ consider() }}
    }
}
bests[thread] = best;
winners[thread] = winner;
barrier(CLK_LOCAL_MEM_FENCE);
for (int active = {{ size // 2 }}; active > 0; active /= 2) {
    if (active < sharers && sharer < active) {
        const {{ acc.type() }} value = bests[thread + active * apart];
        const {{ index }} place = winners[thread + active * apart];
        {{ consider() }}
        bests[thread] = best;
        winners[thread] = winner;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
if (sharer == 0 && item < results) {
    const long {{ acc.result }} = {{ "positions[winner * 2 * results + item]" if of_parts else "winner" }};
    {{ finish }}
}
