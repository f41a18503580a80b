__attribute__((noinline)) void SELF_copy(
    global const {{ type }} *restrict from, global {{ type }} *restrict to, long begin, long end, long run, long pitch)
{
    for (long row = begin / run; row * run < end; row++) {
        const long shift = row * (pitch - run), end_run = min((row + 1) * run, end);
        for (long element = max(row * run, begin); element < end_run; element++) {
            to[element + shift] = from[element];
        }
    }
}
