% for acc in sums
local {{ acc.type() }} shared_{{ acc.total }}[{{ threads }}];
% endfor
% if is_whole
const int sharers = {{ threads }};
% endif
// `sharers` work-items share each row. Those beyond the last row only keep the barriers.
const int thread = get_local_id(0), sharer = thread & (sharers - 1);
const {{ index }} wanted = get_group_id(0) * ({{ threads }} / sharers) + thread / sharers;
const {{ index }} item = min(wanted, items - 1), end = wanted < items ? length : 0;
{{ where }}
% for pass in passes
{{ pass }}
% endfor
% if finish
if (sharer == 0 && wanted < items) {
    {{ finish }}
}
% endif
