% for acc in sums
{{ acc.type(width) }} {{ acc.total }} = {{ acc.identity(width) }}{{ ", " ~ acc.error ~ " = 0" if block and acc.compensated }};
% endfor
% for size in outer
for (long r{{ loop.index0 }} = 0; r{{ loop.index0 }} < {{ size }}; r{{ loop.index0 }}++) {
% endfor
% if block and sums
for (long next = 0; next < {{ columns }};) {
    const long end_block = min(next + {{ block * width }}, (long){{ columns }});
% for acc in sums
    {{ acc.type(width) }} {{ acc.block }} = {{ acc.identity(width) }};
% endfor
    SHORT_LOOP
    for (; next < end_block; next += {{ width }}) {
% else
    SHORT_LOOP
    for (long next = 0; next < {{ columns }}; next += {{ width }}) {
% endif
% if ragged
        // A ragged end steps back. What it sees twice is stored twice, and counted once.
        const long column = next < {{ columns }} - {{ width }} ? next : {{ columns }} - {{ width }};
% if sums
        const int{{ width }} unseen = (int{{ width }})({{ range(width) | join(", ") }}) >= (int)(next - column);
% endif
% else
        const long column = next;
% endif
        {{ work }}
% for acc in sums
% set running = acc.block if block else acc.total
% if ragged
        const {{ acc.type(width) }} {{ acc.rest }} = {{ acc.only("unseen", width) }};
% endif
        {{ running }} = {{ acc.combine(running, acc.rest if ragged else acc.value, width) }};
% endfor
    }
% if block and sums
% for acc in sums
    {{ acc.collect(width) }}
% endfor
}
% endif
% for _ in outer
}
% endfor
% for acc in sums
{{ acc.across_lanes(width) }}
% endfor
