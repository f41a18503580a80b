% set r, start, stop = nest[-1]
{{ invariants }}
const long begin = id1 * length_each, end = min(begin + length_each, length);
const long first_item = id0 * items_each, end_item = min(first_item + items_each, items);
for (long item = first_item; item < end_item; item++) {
    {{ where }}
% for acc in sums
    {{ acc.type(width) }} {{ acc.total }} = {{ acc.identity(width) }}, {{ acc.block }}{{ ", " ~ acc.error ~ " = 0" if acc.compensated }};
% endfor
% for outer, low, high in nest[:-1]
    for (long {{ outer }} = {{ low }}; {{ outer }} < {{ high }}; {{ outer }}++) {
% endfor
        long {{ r }} = {{ start }};
        while ({{ r }} + {{ width }} <= {{ stop }}) {
            const long end_block = min({{ r }} + {{ block * width }}, (long){{ stop }});
% for acc in sums
            {{ acc.block }} = {{ acc.identity(width) }};
% endfor
            for (; {{ r }} + {{ width }} <= end_block; {{ r }} += {{ width }}) {
                {{ vector }}
% for acc in sums
                {{ acc.block }} = {{ acc.combine(acc.block, acc.value, width) }};
% endfor
            }
% for acc in sums
            {{ acc.collect(width) }}
% endfor
        }
% if scalar
        if ({{ r }} < {{ stop }}) {
% for acc in sums
            {{ acc.type() }} {{ acc.rest }} = {{ acc.identity() }};
% endfor
            SHORT_LOOP
            for (; {{ r }} < {{ stop }}; {{ r }}++) {
                {{ scalar }}
% for acc in sums
                {{ acc.rest }} = {{ acc.combine(acc.rest, acc.value) }};
% endfor
            }
% for acc in sums
            {{ acc.block }} = {{ acc.identity(width) }};
            {{ acc.block }}.s0 = {{ acc.lane(acc.rest) }};
            {{ acc.collect(width) }}
% endfor
        }
% endif
% for _ in nest[:-1]
    }
% endfor
% for acc in sums
    {{ acc.across_lanes(width) }}
% endfor
    {{ finish }}
}
