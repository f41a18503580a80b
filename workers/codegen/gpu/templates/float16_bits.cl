INLINE float{{ n }} float_of_half{{ n }}(ushort{{ n }} bits)
{
    return vload_half{{ n }}(0, (const half *)&bits);
}

INLINE ushort{{ n }} half_bits{{ n }}(float{{ n }} x)
{
    ushort{{ n }} bits;
    vstore_half{{ n }}_rte(x, 0, (half *)&bits);
    return bits;
}
