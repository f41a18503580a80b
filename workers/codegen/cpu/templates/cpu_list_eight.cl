{# A helper that lists non-zeros eight at a time. A table says which lanes each pattern keeps. #}
% set vector, whole = scalar ~ "8", "uint" if scalar == "float" else "ulong"
constant ulong lanes_{{ space }}_{{ scalar }}[256] = {
% for row in table | batch(8)
    {% for lanes in row %}{{ "0x%x" % lanes }}, {% endfor %}

% endfor
};

// Writes eight values and places, and returns how many of them belong to the list. The bits of
// `forced` list lanes even if they are zero, and those of `allowed` are the only ones to list.
__attribute__((always_inline))
static int list_{{ space }}_{{ scalar }}(const {{ vector }} x, const uint forced, const uint allowed, const long place,
    {{ space }} {{ scalar }} *values, {{ space }} uchar *places)
{
    const {{ whole }}8 bits = as_{{ whole }}8(x != 0) & ({{ whole }}8)(1, 2, 4, 8, 16, 32, 64, 128);
    const {{ whole }}4 halves = bits.lo | bits.hi;
    const {{ whole }}2 quarters = halves.lo | halves.hi;
    const uint pattern = (quarters.x | quarters.y | forced) & allowed;
    const ulong lanes = lanes_{{ space }}_{{ scalar }}[pattern];
    const {{ whole }}8 from = convert_{{ whole }}8(as_uchar8(lanes));
% if is_clang
    // Clang makes one instruction of this, and a call of `shuffle`.
    vstore8(({{ vector }})({% for lane in range(8) %}x[from.s{{ lane }}]{{ ", " if not loop.last }}{% endfor %}), 0, values);
% else
    vstore8(shuffle(x, from), 0, values);
% endif
    vstore8(as_uchar8(lanes + place * 0x0101010101010101UL), 0, places);
    return {{ "__builtin_popcount" if is_clang else "popcount" }}(pattern);
}
