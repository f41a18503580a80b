{# PoCL compiles a kernel's own body three times, but a function that it calls only once. #}
% if wide
__attribute__((min_vector_width(512)))
% endif
__attribute__((noinline))
static void SELF_item(PARAMETERS,
    const long id0, const long id1, const long id2)
{
{{ body }}
}
