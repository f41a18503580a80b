// Word `position % 4` of Philox-4x32-10 for the counter (position / 4, count).
__attribute__((always_inline)) uint{{ n }} philox{{ n }}(long{{ n }} position, long{{ n }} count, long{{ n }} key)
{
    const ulong{{ n }} block = as_ulong{{ n }}(position) >> 2;
    uint{{ n }} a = convert_uint{{ n }}(block), b = convert_uint{{ n }}(block >> 32);
    uint{{ n }} c = convert_uint{{ n }}(count), d = convert_uint{{ n }}(count >> 32);
    uint{{ n }} key0 = convert_uint{{ n }}(key), key1 = convert_uint{{ n }}(key >> 32);
    for (int round = 0; round < 10; round++) {
        const ulong{{ n }} first = convert_ulong{{ n }}(a) * 0xD2511F53UL;
        const ulong{{ n }} second = convert_ulong{{ n }}(c) * 0xCD9E8D57UL;
        a = convert_uint{{ n }}(second >> 32) ^ b ^ key0;
        b = convert_uint{{ n }}(second);
        c = convert_uint{{ n }}(first >> 32) ^ d ^ key1;
        d = convert_uint{{ n }}(first);
        key0 += 0x9E3779B9U;
        key1 += 0xBB67AE85U;
    }
    const uint{{ n }} word = convert_uint{{ n }}(position) & 3U;
    return word < 2U ? (word == 0U ? a : b) : (word == 2U ? c : d);
}
