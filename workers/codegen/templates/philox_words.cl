// All four words of Philox-4x32-10 for each lane's counter.
INLINE void philox_words{{ n }}(ulong{{ n }} counter, long{{ n }} count, long{{ n }} key, uint{{ n }} *words)
{
    % filter indent(4, true)
    % include "philox_rounds.cl"
    % endfilter
    words[0] = convert_uint{{ n }}(a), words[1] = convert_uint{{ n }}(b);
    words[2] = convert_uint{{ n }}(c), words[3] = convert_uint{{ n }}(d);
}
