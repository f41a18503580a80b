{# Declares each result, from the totals of the `sharers` work-items that lie `apart`. #}
% if shuffle
% for mask in [16, 8, 4, 2, 1] if mask < shuffle.lanes
% for acc in sums
{
    const float {{ acc.rest }} = SHUFFLE({{ acc.total }}, {{ mask }});
    if ({{ mask }} < sharers) {{ acc.total }} = {{ acc.combine(acc.total, acc.rest) }};
}
% endfor
% endfor
% for acc in sums
if (thread % {{ shuffle.lanes }} == 0) shared_{{ acc.total }}[thread / {{ shuffle.lanes }}] = {{ acc.total }};
% endfor
barrier(CLK_LOCAL_MEM_FENCE);
% for acc in sums
if (sharers > {{ shuffle.lanes }}) {{ acc.total }} = shared_{{ acc.total }}[(thread - sharer) / {{ shuffle.lanes }}];
// Unrolled, it makes ptxas spill.
#pragma unroll 1
for (int subgroup = 1; subgroup < sharers / {{ shuffle.lanes }}; subgroup++) {
    const float {{ acc.rest }} = shared_{{ acc.total }}[(thread - sharer) / {{ shuffle.lanes }} + subgroup];
    {{ acc.total }} = {{ acc.combine(acc.total, acc.rest) }};
}
const float {{ acc.result }} = {{ acc.total }};
% endfor
% else
% for acc in sums
shared_{{ acc.total }}[thread] = {{ acc.total }};
% endfor
barrier(CLK_LOCAL_MEM_FENCE);
for (int active = {{ size // 2 }}; active > 0; active /= 2) {
    if (active < sharers && sharer < active) {
% for acc in sums
        const {{ acc.type() }} {{ acc.value }} = shared_{{ acc.total }}[thread], {{ acc.rest }} = shared_{{ acc.total }}[thread + active * {{ apart }}];
        shared_{{ acc.total }}[thread] = {{ acc.combine(acc.value, acc.rest) }};
% endfor
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
% for acc in sums
const {{ acc.type() }} {{ acc.result }} = shared_{{ acc.total }}[thread - sharer * {{ apart }}];
% endfor
% endif
