// Each lane of x and of y holds two bfloat16s. It adds both their products to the lane's sum.
INLINE float{{ n }} dot_pairs{{ n }}(float{{ n }} x, float{{ n }} y, float{{ n }} sum)
{
% if is_native
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
% else
    // In the instruction's order, which takes the upper halves first.
    const uint{{ n }} a = as_uint{{ n }}(x), b = as_uint{{ n }}(y);
    sum = fma(as_float{{ n }}(a & 0xffff0000u), as_float{{ n }}(b & 0xffff0000u), sum);
    return fma(as_float{{ n }}(a << 16), as_float{{ n }}(b << 16), sum);
% endif
}

