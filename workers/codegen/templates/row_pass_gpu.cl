{{ invariants }}
% if sums
% for acc in sums
{{ acc.type() }} {{ acc.total }} = {{ acc.identity() }}{{ ", " ~ acc.error ~ " = 0" if acc.compensated }};
% endfor
% set first = "sharer"
% include "share_gpu.cl"
% set size, apart = threads, "1"
% include "tree_gpu.cl"
% else
for ({{ index }} place = sharer; place < end; place += sharers) {
    {{ work }}
}
% endif
