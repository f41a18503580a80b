// A bfloat16 is the upper half of a float.
INLINE float{{ n }} float_of_bfloat{{ n }}(ushort{{ n }} bits)
{
    return as_float{{ n }}(convert_uint{{ n }}(bits) << 16);
}

// Of a float that has been rounded.
INLINE ushort{{ n }} bfloat_bits{{ n }}(float{{ n }} x)
{
    return convert_ushort{{ n }}(as_uint{{ n }}(x) >> 16);
}

// The nearest bfloat16, or at a tie the even one. A NaN is made quiet, so that it stays a NaN.
INLINE float{{ n }} round_bfloat{{ n }}(float{{ n }} x)
{
    const uint{{ n }} bits = as_uint{{ n }}(x), nudged = bits + 0x7fffu + (bits >> 16 & 1u);
    return as_float{{ n }}((x == x ? nudged : bits | 0x400000u) & 0xffff0000u);
}

