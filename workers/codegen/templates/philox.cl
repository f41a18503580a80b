// Word `position % 4` of Philox-4x32-10 for the counter (position / 4, count).
__attribute__((always_inline)) uint{{ n }} philox{{ n }}(long{{ n }} position, long{{ n }} count, long{{ n }} key)
{
    % if n == "4"
    // A GPU's work-item usually has the four positions of one counter, and so needs one block.
    const long4 unlike = (position ^ ((position.s0 & ~3L) | (long4)(0, 1, 2, 3))) | (count ^ count.s0) | (key ^ key.s0);
    if (!(unlike.s0 | unlike.s1 | unlike.s2 | unlike.s3)) {
        uint words[4];
        philox_words((ulong)position.s0 >> 2, count.s0, key.s0, words);
        return (uint4)(words[0], words[1], words[2], words[3]);
    }
    % endif
    const ulong{{ n }} counter = as_ulong{{ n }}(position) >> 2;
    % filter indent(4, true)
    % include "philox_rounds.cl"
    % endfilter
    const long{{ n }} word = position & 3L;
    return convert_uint{{ n }}(word < 2L ? (word == 0L ? a : b) : (word == 2L ? c : d));
}
