{# The instruction's first operand becomes the upper half. #}
uint {{ name }}(float2 x)
{
    uint pair;
    __asm__("cvt.rn.{{ half }}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x.s1), "f"(x.s0));
    return pair;
}
