{# Leaves in a, b, c and d the words of Philox-4x32-10 for (counter, count) and `key`. #}
// Each word is the low half of a ulong, so that a vector's lanes never need repacking.
ulong{{ n }} a = counter, b = a >> 32;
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
