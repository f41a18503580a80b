% set r, start, stop = nest[-1]
{{ invariants }}
const long begin = get_global_id(1) * length_each, end = min(begin + length_each, length);
const long first_item = get_global_id(0) * items_each, end_item = min(first_item + items_each, items);
for (long item = first_item; item < end_item; item++) {
    {{ where }}
    {{ acc.type(width) }} total = {{ acc.identity(width) }}{{ ", error = 0" if acc.compensated }};
% for outer, low, high in nest[:-1]
    for (long {{ outer }} = {{ low }}; {{ outer }} < {{ high }}; {{ outer }}++) {
% endfor
        long {{ r }} = {{ start }};
        while ({{ r }} + {{ width }} <= {{ stop }}) {
            const long end_block = min({{ r }} + {{ block * width }}, (long){{ stop }});
            {{ acc.type(width) }} block = {{ acc.identity(width) }};
            for (; {{ r }} + {{ width }} <= end_block; {{ r }} += {{ width }}) {
                {{ vector }}
                block = {{ acc.combine("block", "value", width) }};
            }
            {{ acc.collect("total", "error", "block", width) }}
        }
% if scalar
        {{ acc.type() }} rest = {{ acc.identity() }};
        SHORT_LOOP
        for (; {{ r }} < {{ stop }}; {{ r }}++) {
            {{ scalar }}
            rest = {{ acc.combine("rest", "value") }};
        }
        {{ acc.type(width) }} last = {{ acc.identity(width) }};
        last.s0 = {{ acc.lane("rest") }};
        {{ acc.collect("total", "error", "last", width) }}
% endif
% for _ in nest[:-1]
    }
% endfor
% for half in (8, 4, 2) if half < width
    % set whole = "total" ~ (2 * half if 2 * half < width else "")
    const {{ acc.type(half) }} total{{ half }} = {{ acc.combine(whole ~ ".lo", whole ~ ".hi", half) }};
% endfor
% set pair = "total2" if width > 2 else "total"
    const {{ acc.type() }} result = {{ acc.combine(pair ~ ".s0", pair ~ ".s1") if width > 1 else "total" }};
    {{ finish }}
}
