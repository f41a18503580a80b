{{ invariants }}
% if sums
% for acc in sums
{{ acc.type() }} {{ acc.total }} = {{ acc.identity() }}{{ ", " ~ acc.error ~ " = 0" if acc.compensated }};
% endfor
% set first = "sharer"
% include "share_gpu.cl"
% set size, apart = threads, "1"
% include "tree_gpu.cl"
% for acc in sums
const {{ acc.type() }} {{ acc.result }} = shared_{{ acc.total }}[thread - sharer];
% endfor
% else
for ({{ index }} place = sharer; place < end; place += sharers) {
    {{ work }}
}
% endif
