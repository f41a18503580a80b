% for acc in sums
local {{ acc.type() }} shared_{{ acc.total }}[{{ size }}];
{{ acc.type() }} {{ acc.total }} = {{ acc.identity() }}{{ ", " ~ acc.error ~ " = 0" if acc.compensated }};
% endfor
% include "reduce_layout.cl"
if (item < results) {
    {{ invariants }}
% set first = "begin + sharer"
% include "share_gpu.cl"
}
% set apart = "apart"
% include "tree_gpu.cl"
if (sharer == 0 && item < results) {
    {{ finish }}
}
