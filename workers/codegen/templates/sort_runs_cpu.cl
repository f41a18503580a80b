% from "jobs.cl" import each_job with context
% from "sort_ends.cl" import layout, put with context
{{ layout() }}
{{ each_job() }} {
    const long row = job / jobs_a_row, first = job % jobs_a_row * run, base = row * length + first;
    const int count = min(run, length - first), kept = min(keep, (long)count);
    global const {{ type }} *const x = in0 + base;
    if (count <= {{ most_counted }}) {
        // Counting what comes before each element takes no branch, and fills vectors.
        {{ key }} held[{{ most_counted }}];
        {{ signed }} ranks[{{ width }}];
        for (int i = 0; i < count; i++) {
            held[i] = sort_key_{{ type }}(x[i]) ^ flip;
        }
        for (int block = 0; block < count; block += {{ width }}) {
            const {{ key }}{{ width }} these = vload{{ width }}(0, held + block);
            const {{ signed }}{{ width }} numbers = ({{ signed }}{{ width }})({{ range(width) | join(", ") }}) + ({{ signed }})block;
            {{ signed }}{{ width }} before = 0;
            for (int other = 0; other < count; other++) {
                before -= (held[other] < these) | ((held[other] == these) & (({{ signed }})other < numbers));
            }
            vstore{{ width }}(before, 0, ranks);
            for (int i = block; i < min(block + {{ width }}, count); i++) {
                const int rank = ranks[i - block];
                if (rank < kept) {
                    {{ put("to + base", "rank", "held[i]", "first + i") }}
                }
            }
        }
        continue;
    }
    long from = total - to + base, into = to + base;
    if (kept <= {{ most_selected }}) {
        // Few are wanted: keep the best so far in order. Most elements lose to the last of them.
        global {{ key }} *const best = keys + from;
        global int *const found = places + from;
        {{ key }} worst = 0;
        for (int i = 0; i < count; i++) {
            const {{ key }} mine = sort_key_{{ type }}(x[i]) ^ flip;
            if (i < kept || mine < worst) {
                int slot = min(i, kept - 1);
                for (; slot > 0 && best[slot - 1] > mine; slot--) {
                    best[slot] = best[slot - 1];
                    found[slot] = found[slot - 1];
                }
                best[slot] = mine;
                found[slot] = first + i;
                worst = best[min(i, kept - 1)];
            }
        }
    } else {
        // A radix sort, a byte at a time from the lowest, less the bytes that all keys share.
        int starts[{{ bits // 8 }}][256] = { {0} };
        for (int i = 0; i < count; i++) {
            const {{ key }} mine = sort_key_{{ type }}(x[i]) ^ flip;
            keys[from + i] = mine;
            places[from + i] = first + i;
            #pragma unroll
            for (int byte = 0; byte < {{ bits // 8 }}; byte++) {
                starts[byte][mine >> 8 * byte & 255]++;
            }
        }
        for (int byte = 0; byte < {{ bits // 8 }}; byte++) {
            if (starts[byte][keys[from] >> 8 * byte & 255] == count) {
                continue;
            }
            for (int digit = 0, sum = 0; digit < 256; digit++) {
                const int its = starts[byte][digit];
                starts[byte][digit] = sum;
                sum += its;
            }
            for (int i = 0; i < count; i++) {
                const {{ key }} mine = keys[from + i];
                const int slot = starts[byte][mine >> 8 * byte & 255]++;
                keys[into + slot] = mine;
                places[into + slot] = places[from + i];
            }
            const long spare = from;
            from = into;
            into = spare;
        }
    }
    for (int i = 0; i < kept; i++) {
        {{ put("to + base", "i", "keys[from + i]", "places[from + i]") }}
    }
}
