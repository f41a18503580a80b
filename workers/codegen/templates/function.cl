% set type = scalar ~ (width if width > 1 else "")
{{ type }} {{ name }}_{{ type }}({% for x in operands %}{{ type }} {{ x }}{{ ", " if not loop.last }}{% endfor %})
{
% if width == 1
    {{ body | trim | indent(4) }}
% else
    {{ type }} result;
% for lane in "0123456789abcdef"[:width]
    result.s{{ lane }} = {{ name }}_{{ scalar }}({% for x in operands %}{{ x }}.s{{ lane }}{{ ", " if not loop.last }}{% endfor %});
% endfor
    return result;
% endif
}
