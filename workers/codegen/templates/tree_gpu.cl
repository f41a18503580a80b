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
