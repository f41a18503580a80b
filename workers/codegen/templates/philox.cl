// Word `position % 4` of Philox-4x32-10 for the counter (position / 4, count).
__attribute__((always_inline)) uint{{ n }} philox{{ n }}(long{{ n }} position, long{{ n }} count, long{{ n }} key)
{
    const ulong{{ n }} counter = as_ulong{{ n }}(position) >> 2;
    % filter indent(4, true)
    % include "philox_rounds.cl"
    % endfilter
    const long{{ n }} word = position & 3L;
    return convert_uint{{ n }}(word < 2L ? (word == 0L ? a : b) : (word == 2L ? c : d));
}
