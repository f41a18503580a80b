float8 {{ name }}({{ a }} a, uint8 b, float8 c)
{
    return intel_sub_group_{{ half }}_{{ half }}_matrix_mad_k16(as_{{ "int" if instruction.lanes == 8 else "short" }}8(a), as_int8(b), c);
}
