% set builtin, rows = "intel_sub_group_%s_%s_matrix_mad_k16" % (half, half), "int8" if instruction.lanes == 8 else "short8"
// Some versions of the compiler have the function, and do not declare it.
float8 __attribute__((overloadable)) {{ builtin }}({{ rows }} a, int8 b, float8 c);

float8 {{ name }}({{ a }} a, uint8 b, float8 c)
{
    return {{ builtin }}(as_{{ rows }}(a), as_int8(b), c);
}
