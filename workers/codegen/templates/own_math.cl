{# Each polynomial is a weighted minimax fit on the range that it is used for. #}
% set F, I = "float" ~ n, "int" ~ n
% macro polynomial(x, coefficients)
{{ F }} p = {{ coefficients[0] }}f;
% for c in coefficients[1:]
    p = fma(p, {{ x }}, ({{ F }})({{ c }}f));
% endfor
% endmacro
% if name == "exp"
// q and k such that exp(x) is (1 + q) * 2^k.
INLINE {{ F }} exp_parts_{{ F }}({{ F }} x, {{ I }} *k)
{
    // Adding 1.5 * 2^23 rounds to a whole number, which then lies in the low bits.
    const {{ F }} shifted = fma(x, ({{ F }})1.44269504f, ({{ F }})12582912.0f), whole = shifted - 12582912.0f;
#ifdef NO_FMA
    // The first part of log(2) is so short that its product is exact.
    const {{ F }} r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
#else
    const {{ F }} r = fma(whole, ({{ F }})1.90465421e-9f, fma(whole, ({{ F }})-0.693147182f, x));
#endif
    {{ polynomial("r", [0.00138825076, 0.00836658048, 0.0416672018, 0.166665432, 0.499999981]) | trim }}
    *k = as_{{ I }}(as_u{{ I }}(shifted) - 0x4b400000);
    return fma(p, r * r, r);
}

INLINE {{ F }} two_to_{{ F }}({{ I }} k)
{
    return as_{{ F }}((as_u{{ I }}(k) + 127) << 23);
}

INLINE {{ F }} own_exp_{{ F }}({{ F }} x)
{
    // What would underflow is set aside, since underflow is slow on some processors.
    const {{ I }} vanishes = x < -104.0f;
    {{ I }} k;
    const {{ F }} q = exp_parts_{{ F }}(vanishes ? ({{ F }})0 : x > 89.0f ? ({{ F }})89 : x, &k);
    // Two factors reach the ends of the range, where 2^k alone is not a normal number.
    return vanishes ? ({{ F }})0 : (q + 1.0f) * two_to_{{ F }}(k >> 1) * two_to_{{ F }}(k - (k >> 1));
}
% elif name == "sigmoid"
INLINE {{ F }} own_sigmoid_{{ F }}({{ F }} x)
{
    return 1.0f / (1.0f + own_exp_{{ F }}(-x));
}
% elif name == "tanh"
INLINE {{ F }} own_tanh_{{ F }}({{ F }} x)
{
    const u{{ I }} sign = as_u{{ I }}(x) & 0x80000000;
    const {{ F }} a = as_{{ F }}(as_u{{ I }}(x) ^ sign), twice = a + a;
    {{ I }} k;
    const {{ F }} q = exp_parts_{{ F }}(twice > 20.0f ? ({{ F }})20 : twice, &k), scale = two_to_{{ F }}(k);
    const {{ F }} less_one = fma(q, scale, scale - 1.0f);
    return as_{{ F }}(as_u{{ I }}(less_one / (less_one + 2.0f)) | sign);
}
% elif name == "erf"
INLINE {{ F }} own_erf_{{ F }}({{ F }} x)
{
    const u{{ I }} sign = as_u{{ I }}(x) & 0x80000000;
    const {{ F }} a = as_{{ F }}(as_u{{ I }}(x) ^ sign), square = a * a;
    const {{ F }} beyond = a > 4.0f ? ({{ F }})3 : a - 1.0f;
    {{ polynomial("square", [7.85385769e-05, -0.000801019252, 0.00518832756, -0.0268538119, 0.112835851, -0.376126258, 0.128379166]) | trim }}
    const {{ F }} small = fma(p, a, a);
    // The logarithm of erfc.
    {{ polynomial("beyond", [0.000185574894, -0.00182616638, 0.00989089588, -0.0415006904, -0.843118336, -2.63896682, -1.84960552]) | trim | replace(F ~ " p", "p") }}
    {{ I }} k;
    const {{ F }} q = exp_parts_{{ F }}(p, &k), large = 1.0f - (q + 1.0f) * two_to_{{ F }}(k);
    return as_{{ F }}(as_u{{ I }}(a >= 1.0f ? large : small) | sign);
}
% endif
