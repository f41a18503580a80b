// An unsigned number that sorts as `x` does.
{{ key }} sort_key_{{ type }}({{ type }} x)
{
% if kind == "f"
    const {{ key }} bits = as_{{ key }}(x), sign = ({{ key }})1 << {{ bits - 1 }};
    if ((bits & ~sign) > as_{{ key }}(({{ type }})INFINITY))
        return ~({{ key }})0;
    return bits > sign ? ~bits : bits | sign;
% elif kind == "i"
    return ({{ key }})x ^ ({{ key }})1 << {{ bits - 1 }};
% else
    return x;
% endif
}
