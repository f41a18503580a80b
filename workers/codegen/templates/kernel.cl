% set declared = parameters.values() | join(",\n    ")
% if functions
{{ functions }}

% endif
% if group
% if attributes
__attribute__(({{ attributes }}))
% endif
KERNEL({{ group | join(", ") }})
void SELF(
    {{ declared }})
{
{{ body }}
}
% else
WORK_ITEM void SELF_item(
    {{ declared }},
    const long id0, const long id1, const long id2)
{
{{ body }}
}

KERNEL(1, 1, 1)
void SELF(
    {{ declared }})
{
    // A launch with no buffers only has the driver compile it.
    if ({{ parameters | first }}) SELF_item({{ parameters | join(", ") }}, get_global_id(0), get_global_id(1), get_global_id(2));
}
% endif
