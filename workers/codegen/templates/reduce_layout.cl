// A work-group finds `results_each` results. `sharers` work-items share the length of each.
const int thread = get_local_id(0), sharers = {{ size }} / results_each;
% if columns
const int slot = thread % results_each, sharer = thread / results_each, apart = results_each;
% else
const int slot = thread / sharers, sharer = thread % sharers, apart = 1;
% endif
const {{ index }} item = get_group_id(0) * results_each + slot;
const {{ index }} begin = get_global_id(1) * length_each, end = min(begin + length_each, length);
{{ where }}
