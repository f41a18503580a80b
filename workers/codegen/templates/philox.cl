// Word `position % 4` of Philox-4x32-10 for the counter (position / 4, count).
// Each word is the low half of a ulong, so that a vector's lanes never need repacking.
__attribute__((always_inline)) uint{{ n }} philox{{ n }}(long{{ n }} position, long{{ n }} count, long{{ n }} key)
{
    ulong{{ n }} a = as_ulong{{ n }}(position) >> 2, b = a >> 32;
    ulong{{ n }} c = as_ulong{{ n }}(count), d = c >> 32;
    ulong{{ n }} key0 = as_ulong{{ n }}(key), key1 = key0 >> 32;
    #pragma unroll
    for (int round = 0; round < 10; round++) {
        const ulong{{ n }} first = (a & 0xFFFFFFFFUL) * 0xD2511F53UL;
        const ulong{{ n }} second = (c & 0xFFFFFFFFUL) * 0xCD9E8D57UL;
        a = (second >> 32) ^ b ^ key0;
        b = second;
        c = (first >> 32) ^ d ^ key1;
        d = first;
        key0 += 0x9E3779B9UL;
        key1 += 0xBB67AE85UL;
    }
    const long{{ n }} word = position & 3L;
    return convert_uint{{ n }}(word < 2L ? (word == 0L ? a : b) : (word == 2L ? c : d));
}
