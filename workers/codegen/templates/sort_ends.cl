% macro layout()
global {{ key }} *const keys = (global {{ key }} *)scratch;
global int *const places = (global int *)(keys + 2 * total);
% endmacro
% macro put(offset, number, key, place)
% if gives_result
if (last) {
    out0[row * keep + {{ number }}] = {{ place }};
} else {
% endif
    keys[{{ offset }} + {{ number }}] = {{ key }};
    places[{{ offset }} + {{ number }}] = {{ place }};
% if gives_result
}
% endif
% endmacro
