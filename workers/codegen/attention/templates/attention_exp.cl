{# Weights that will be rounded to half precision can take the hardware's own exponential. #}
INLINE float {{ name }}(float x)
{
% if is_nvidia
    float power;
    __asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * M_LOG2E_F));
    return power;
% else
    return x < -87.0f ? 0.0f : {{ "native_exp" if name == "quick_exp" else "own_exp_float" }}(x);
% endif
}
