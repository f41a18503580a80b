{# What attention's kernels share. Arrays of [VECTORS] hold a panel of targets in their lanes. #}
% from "cpu_tile.cl" import accumulate, declarations, each, transpose, with_tile, zeroed with context

% set n = tile.lanes

% macro sizes()
{{ declarations() }}
typedef int{{ n }} test;
enum { TARGETS = {{ block_targets }}, PANELS = TARGETS / PANEL, SOURCES = {{ block_sources }}, TERMS = {{ packing.terms }} };
% for name, tensor in (("KEY", key), ("VALUE", value))
enum { {{ name }}_DEPTH = {{ tensor.depth }}, {{ name }}_VECTORS = ({{ name }}_DEPTH + LANES - 1) / LANES };
enum { {{ name }}_STEPS = ({{ name }}_DEPTH + TERMS - 1) / TERMS, {{ name }}_WIDTH = ({{ name }}_STEPS + LANES - 1) / LANES };
% endfor
// A score this far below its target's largest has a weight that is not a normal number.
const float negligible = -87.0f;
{%- endmacro %}

{# Defines `name` as the exponential of `x`, which is at most zero. #}
% macro exponential(name, x)
const vec {{ name }}_power = {{ x }};
test {{ name }}_whole;
const vec {{ name }}_part = exp_parts_float{{ n }}({{ name }}_power, &{{ name }}_whole), {{ name }}_unit = two_to_float{{ n }}({{ name }}_whole);
const vec {{ name }} = {{ name }}_power < negligible ? (vec)0 : fma({{ name }}_part, {{ name }}_unit, {{ name }}_unit);
{%- endmacro %}

{# Defines `name` as the sum, the least or the largest of a vector's lanes. #}
% macro over_lanes(name, x, combine="%s + %s")
const vec {{ name }}{{ n }} = {{ x }};
% for half in (8, 4, 2, 1) if half < n
const float{{ half if half > 1 }} {{ name }}{{ half if half > 1 }} = {{ combine % (name ~ 2 * half ~ ".lo", name ~ 2 * half ~ ".hi") }};
% endfor
% endmacro

% macro each_score(count="count")
for (int k = 0; k < {{ count }}; k++) {
    #pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        {{ caller() | trim }}
    }
}
% endmacro

{# A panel's last lanes repeat the last target. #}
{% macro target_of(lane) %}min(first_target + p * PANEL + {{ lane }}, targets - 1){% endmacro %}

{# Fills `panel[k]` from `rows[target][k]`, for k below `count`. #}
% macro turn(panel, rows, count)
for (int v = 0; v < VECTORS; v++) {
    for (int k = 0; k < {{ count }}; k += 4) {
        {{ transpose("(scalar *)" ~ rows ~ "[v * LANES + %d] + k", panel ~ "[k + %d][v]") }}
    }
}
% endmacro

{# Packs panel p of the query, or of the output's gradient. #}
% macro pack_targets(panel, tensor, name)
{
    vec rows[PANEL][{{ name }}_WIDTH];
    SHORT_LOOP
    for (int i = 0; i < PANEL; i++) {
        {{ tensor.pointer }}row = {{ tensor.at("example", target_of("i"), "head") }};
        {{ ask_for(tensor, "example", "first_target + (p + 1) * PANEL + i", "head") }}
        % for vector in tensor.along("row")
        rows[i][{{ loop.index0 }}] = {{ vector }};
        % endfor
    }
    {{ turn(panel, "rows", name ~ "_STEPS") }}
}
% endmacro

% macro ask_for(tensor)
% for first in range(0, tensor.depth, 64 // tensor.dtype.size)
PREFETCH({{ tensor.at(*varargs) }} + {{ first }});
% endfor
% endmacro

{# Packs the block's keys or values, for sums over their depth. A last tile repeats the last. #}
% macro pack_along(block, tensor)
SHORT_LOOP
for (int k = 0; k < (width + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS; k++) {
    {{ tensor.pointer }}row = {{ tensor.at("example", "first_source + min(k, width - 1)", "group") }};
    {{ ask_for(tensor, "example", "first_source + k + AHEAD", "group") }}
    % for vector in tensor.along("row")
    {{ block }}[k][{{ loop.index0 }}] = {{ vector }};
    % endfor
}
% endmacro

{# The same, for sums over the sources. #}
% macro pack_across(block, tensor)
SHORT_LOOP
for (int k = 0; k < width; k += TERMS) {
    {{ tensor.pointer }}row = {{ tensor.at("example", "first_source + k", "group") }};
    % if packing.terms > 1
    {{ tensor.pointer }}next = {{ tensor.at("example", "first_source + min(k + 1, width - 1)", "group") }};
    % endif
    % for term in range(packing.terms)
    {{ ask_for(tensor, "example", "first_source + k + AHEAD + %d" % term, "group") }}
    % endfor
    % for vector in tensor.across("row", "next")
    {{ block }}[k / TERMS][{{ loop.index0 }}] = {{ vector }};
    % endfor
}
% endmacro

{# For `count` sources: products[k] = the sum over the depth of block[k] times the panel. #}
% macro by_pair(products, block, panel, name)
for (int j = 0; j < count; j += TILE_ROWS) {
    {{ zeroed() }}
    {{ accumulate(name ~ "_STEPS", "*((scalar *)" ~ block ~ "[j + r] + k)", panel ~ "[k][v]") }}
    {{ each(products ~ "[j + r][v] = tile[r][v]") }}
}
% endmacro

{# Adds to sums[depth] the block's first `count` rows, times their weights. #}
% macro by_target(sums, weights, block, name, before="%s")
% if packing.terms > 1
if (count % 2) {
    {{ written_out(weights ~ "[count][v] = 0", v=tile.vectors) }}
}
% call each_score("(count + 1) / 2")
{{ weights }}[k][v] = {{ packing.of_floats(weights ~ "[2 * k][v]", weights ~ "[2 * k + 1][v]", n) }};
% endcall
% endif
for (int j = 0; j < {{ name }}_DEPTH; j += TILE_ROWS) {
    const int height = {{ name }}_DEPTH - j;
    % call(rows) with_tile()
    {{ accumulate("(count + TERMS - 1) / TERMS", "*((scalar *)" ~ block ~ "[k] + j + r)", weights ~ "[k][v]", rows) }}
    {{ each(sums ~ "[j + r][v] = " ~ before % (sums ~ "[j + r][v]") ~ " + tile[r][v]", rows) }}
    % endcall
}
% endmacro

{# Puts `x` in vector `number` of a row of a result, or adds it there if `adds`. #}
% macro put(tensor, row, number, x, adds="0")
if ({{ number }} < {{ tensor.depth // n }}) {
    vstore{{ n }}({{ adds }} ? vload{{ n }}({{ number }}, {{ row }}) + {{ x }} : {{ x }}, {{ number }}, {{ row }});
% if tensor.depth % n
} else if ({{ number }} == {{ tensor.depth // n }}) {
    const vec last = {{ x }};
    % for lane in range(tensor.depth % n)
    % set element = "%s[%d]" % (row, tensor.depth // n * n + lane)
    {{ element }} = ({{ adds }} ? {{ element }} : 0) + last.s{{ "%x" % lane }};
    % endfor
% endif
}
% endmacro

{# Sends panel p of sums[depth] to its targets' rows of a result. #}
% macro put_targets(tensor, sums, name, adds="0")
for (int i = 0; i < PANEL; i += 4) {
    for (int j = 0; j < {{ name }}_VECTORS; j++) {
        vec four[4];
        {{ transpose("(scalar *)" ~ sums ~ "[j * LANES + %d] + i", "four[%d]") }}
        SHORT_LOOP
        for (int u = 0; u < 4 && first_target + p * PANEL + i + u < targets; u++) {
            global float *row = {{ tensor.at("example", "first_target + p * PANEL + i + u", "head") }};
            {{ put(tensor, "row", "j", "four[u]", adds) }}
        }
    }
}
% endmacro

{# Reads what the steps need for one head. #}
% macro begin_head()
% for step, operands in steps
% if step.change == Change.SCALE
const float scale{{ loop.index0 }} = {{ operands[0].floats(operands[0].at("example", "head")) }};
% endif
% endfor
% endmacro

{# Reads each order's side for a block of targets, and its extremes in each panel. #}
% macro begin_targets()
% for step, operands in steps
% if step.change == Change.ORDER
% set s = loop.index0
long{{ n }} limits{{ s }}[PANELS][VECTORS];
long lowest_limit{{ s }}[PANELS], highest_limit{{ s }}[PANELS];
for (int p = 0; p < panels; p++) {
    long limits[PANEL], low = LONG_MAX, high = LONG_MIN;
    SHORT_LOOP
    for (int i = 0; i < PANEL; i++) {
        limits[i] = *{{ operands[1].at("example", "head", target_of("i")) }};
        low = min(low, limits[i]), high = max(high, limits[i]);
    }
    for (int v = 0; v < VECTORS; v++) limits{{ s }}[p][v] = vload{{ n }}(v, limits);
    lowest_limit{{ s }}[p] = low, highest_limit{{ s }}[p] = high;
}
% endif
% endfor
% endmacro

{# Reads the block's part of one row of a bias or a mask, as what it adds or as 1 where it hides. #}
% macro read_line(line, step, tensor, target)
% set changed = "1.0f - %s" if step.hides and step.keeps else "%s"
{{ tensor.pointer }}row = {{ tensor.at("example", "head", target, "first_source") }};
int k = 0;
% if tensor.varies(3)
for (; k + LANES <= width; k += LANES) {{ line }}[k / LANES] = {{ changed % tensor.floats("row + k", n) }};
% endif
SHORT_LOOP
for (; k < (width + LANES - 1) / LANES * LANES; k++) {
    ((scalar *){{ line }})[k] = {{ changed % tensor.floats("row + min(k, width - 1)" if tensor.varies(3) else "row") }};
}
% endmacro

{# Reads what the steps need for a block of sources, whatever the targets. #}
% macro begin_sources()
% for step, operands in steps
% set s = loop.index0
% if step.change == Change.ORDER
long places{{ s }}[SOURCES], first_place{{ s }} = LONG_MAX, last_place{{ s }} = LONG_MIN;
for (int k = 0; k < width; k++) {
    const long place = places{{ s }}[k] = *{{ operands[0].at("example", "head", "0", "first_source + k") }};
    first_place{{ s }} = min(first_place{{ s }}, place), last_place{{ s }} = max(last_place{{ s }}, place);
}
% elif step.change in (Change.BIAS, Change.MASK) and not operands[0].varies(2)
vec line{{ s }}[SOURCES / LANES];
{
    {{ read_line("line%d" % s, step, operands[0], "0") }}
}
% endif
% endfor
% endmacro

{#
  Defines `count`: the block's sources, less those at its end that no target of panel p can see.
  It goes on to the next panel if an order hides them all.
  A bound on each source's scores goes through the steps, starting from more than any product.
#}
% macro count_visible()
int count = width;
% for step, operands in steps
% if step.change == Change.ORDER and loop.revindex <= final_steps
if ({{ hidden_by_order(step, loop.index0, ("first_place%d" if step.keeps else "last_place%d") % loop.index0) }}) continue;
% endif
% endfor
% if steps | selectattr("0.hides") | list or has_bias
% for step, operands in steps
% set s = loop.index0
% if step.change in (Change.BIAS, Change.MASK) and operands[0].varies(2)
vec lines{{ s }}[PANEL][SOURCES / LANES], line{{ s }}[SOURCES / LANES];
test changes{{ s }} = 0;
SHORT_LOOP
for (int i = 0; i < PANEL; i++) {
    {{ read_line("lines%d[i]" % s, step, operands[0], target_of("i")) }}
}
for (int k = 0; k * LANES < width; k++) {
    vec weakest = lines{{ s }}[0][k];
    for (int i = 0; i < PANEL; i++) {
        const vec x = lines{{ s }}[i][k];
        weakest = {{ "x < weakest" if step.hides else "(x > weakest) | (x != x)" }} ? x : weakest;
        changes{{ s }} |= as_int{{ n }}(x);
    }
    line{{ s }}[k] = weakest;
}
% endif
% endfor
vec lowest = largest[p][0];
for (int v = 1; v < VECTORS; v++) lowest = min(lowest, largest[p][v]);
{{ over_lanes("least", "lowest", "min(%s, %s)") }}
SHORT_LOOP
for (; count; count--) {
    float bound = 1e30f;
    % for step, operands in steps
    % set s = loop.index0
    % if step.change == Change.SCALE
    bound = scale{{ s }} > 0 ? bound * scale{{ s }} : INFINITY;
    % elif step.change == Change.TANH
    bound = 1;
    % elif step.change == Change.BIAS
    bound += ((scalar *)line{{ s }})[count - 1];
    % else
    % set hidden = hidden_by_order(step, s, "places%d[count - 1]" % s) if step.change == Change.ORDER else "((scalar *)line%d)[count - 1]" % s
    if ({{ hidden }} || bound < {{ number(step.fill) }}) bound = {{ number(step.fill) }};
    % endif
    % endfor
    if (!(bound - least < negligible)) break;
}
% endif
% endmacro

{% macro hidden_by_order(step, s, place) -%}
{{ place }} {{ "> highest_limit" if step.keeps else "<= lowest_limit" }}{{ s }}[p]
{%- endmacro %}

{# Makes scores of panel p's products. With `slopes`, it also keeps their derivatives there. #}
% macro apply_steps(slopes=False)
% if slopes
% call each_score()
slopes[k][v] = 1;
% endcall
% endif
% for step, operands in steps
% set s = loop.index0
% if step.change == Change.SCALE
% call each_score()
scores[k][v] *= scale{{ s }};
{{ "slopes[k][v] *= scale%d;" % s if slopes }}
% endcall
% elif step.change == Change.TANH
% call each_score()
const vec x = scores[k][v] = {{ tanh("scores[k][v]") }};
{{ "slopes[k][v] *= 1.0f - x * x;" if slopes }}
% endcall
% elif step.change == Change.ORDER
if ({{ "last_place%d > lowest_limit%d[p]" % (s, s) if step.keeps else "first_place%d <= highest_limit%d[p]" % (s, s) }}) {
    % call each_score()
    {{ hide(step, "convert_int%d(places%d[k] %s limits%d[p][v])" % (n, s, ">" if step.keeps else "<=", s), slopes) }}
    % endcall
}
% elif operands[0].varies(2)
if (any(changes{{ s }} != 0)) {
    vec turned[SOURCES][VECTORS];
    {{ turn("turned", "lines%d" % s, "count") }}
    % call each_score()
    {{ hide(step, "turned[k][v] != 0", slopes) if step.hides else "scores[k][v] += turned[k][v];" }}
    % endcall
}
% else
% call each_score()
% set x = "(vec)*((scalar *)line%d + k)" % s
{{ hide(step, x ~ " != 0", slopes) if step.hides else "scores[k][v] += %s;" % x }}
% endcall
% endif
% endfor
% endmacro

% macro hide(step, condition, slopes)
const test hides = {{ condition }};
scores[k][v] = hides ? (vec){{ number(step.fill) }} : scores[k][v];
{{ "slopes[k][v] = hides ? (vec)0 : slopes[k][v];" if slopes }}
% endmacro

{# A bias may hide sources with a number that only the scores themselves show to be enough. #}
% macro skip_if_negligible()
% if has_bias
test matters = 0;
% call each_score()
matters |= !(scores[k][v] - largest[p][v] < negligible);
% endcall
if (!any(matters)) continue;
% endif
% endmacro

{# Defines gains[k]: what dropout multiplies panel p's weights by. #}
% macro draw()
vec gains[SOURCES][VECTORS];
for (int v = 0; v < VECTORS; v++) {
    long starts[LANES];
    SHORT_LOOP
    for (int i = 0; i < LANES; i++) starts[i] = *{{ dropout.starts.at("example", "head", target_of("v * LANES + i")) }} + first_source;
    const ulong{{ n }} position = as_ulong{{ n }}(vload{{ n }}(0, starts));
    // One counter gives the words of four positions, and a target may begin at any of them.
    const test phase = convert_int{{ n }}(position & 3), is_odd = (phase & 1) != 0, is_late = phase > 1;
    uint{{ n }} words[SOURCES + 4];
    #pragma unroll 1
    for (int k = 0; k < count + 3; k += 4) philox_words{{ n }}((position >> 2) + k / 4, *{{ dropout.runs.at() }}, *{{ dropout.key.at() }}, words + k);
    const float share = {{ dropout.share.floats(dropout.share.at()) }} * {{ 2 ** uniform_bits }}.0f, gain = {{ dropout.gain.floats(dropout.gain.at()) }};
    for (int k = 0; k < count; k++) {
        const uint{{ n }} word = is_late ? (is_odd ? words[k + 3] : words[k + 2]) : (is_odd ? words[k + 1] : words[k]);
        gains[k][v] = convert_float{{ n }}(as_int{{ n }}(word >> {{ 32 - uniform_bits }})) < share ? (vec)gain : (vec)0;
    }
}
% endmacro
