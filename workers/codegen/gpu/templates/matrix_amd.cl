% set n = instruction.a.width
% set operand = ("short" if half == "bf16" else "half") ~ n
% if half == "f16"
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
% endif
static {{ c }} {{ name }}({{ a }} a, {{ b }} b, {{ c }} c)
{
% if instruction.lanes == 64
    return __builtin_amdgcn_mfma_f32_16x16x16{{ "bf16_1k" if half == "bf16" else "f16" }}(as_{{ operand }}(a), as_{{ operand }}(b), c, 0, 0, 0);
% else
    return __builtin_amdgcn_wmma_f32_16x16x16_{{ half }}_w32(as_{{ operand }}(a), as_{{ operand }}(b), c);
% endif
}
