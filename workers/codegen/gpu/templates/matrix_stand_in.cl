// Does in plain C what {{ instruction.name }} does. The lanes exchange their fragments through local memory.
{{ c }} {{ name }}({{ a }} a, {{ b }} b, {{ c }} c, local ushort *exchange)
{
    const uint lane = get_local_id(0) % {{ instruction.lanes }}, warp = get_local_id(0) / {{ instruction.lanes }};
    % set a_size, b_size = instruction.lanes * instruction.a.width, instruction.lanes * instruction.b.width
    local ushort *all_a = exchange + warp * {{ a_size + b_size }}, *all_b = all_a + {{ a_size }};
    % for x, layout in (("a", instruction.a), ("b", instruction.b))
    all_{{ x }} += ({{ place(layout, 2) }}) * {{ layout.extent(0) * instruction.depth }};
    ushort own_{{ x }}[{{ layout.width }}];
    vstore{{ layout.width }}(as_ushort{{ layout.width }}({{ x }}), 0, own_{{ x }});
    for (uint i = 0; i < {{ layout.width }}; i++)
        all_{{ x }}[({{ place(layout, 0) }}) * {{ instruction.depth }} + {{ place(layout, 1) }}] = own_{{ x }}[i];
    % endfor
    barrier(CLK_LOCAL_MEM_FENCE);
    float sums[{{ instruction.c.width }}];
    vstore{{ instruction.c.width }}(c, 0, sums);
    for (uint i = 0; i < {{ instruction.c.width }}; i++) {
        % for x in "ab"
        % set line = place(instruction.c, loop.index0)
        % if half == "bf16"
        const float16 {{ x }}s = float_of_bfloat16(vload16({{ line }}, all_{{ x }}));
        % else
        const float16 {{ x }}s = vload_half16({{ line }}, (local const half *)all_{{ x }});
        % endif
        % endfor
        const float8 terms = as.lo * bs.lo + as.hi * bs.hi;
        sums[i] += dot(terms.lo + terms.hi, (float4)1);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return vload{{ instruction.c.width }}(0, sums);
}
