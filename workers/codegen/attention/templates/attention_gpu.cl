{#
  A group has a block of its own rows, and visits the blocks of the others. Item (y, x) has the
  scores of its own rows y + SIDE * i with the others x + SIDE * j, and their sums at depths x + SIDE * j.
#}
% set owns, others = ("sources", "targets") if by_sources else ("targets", "sources")
% set own_head, other_head = ("group", "head") if by_sources else ("head", "group")
% set grad, _, saved_largest, saved_inverse = saved or (none,) * 4
% set needs_scores = is_gradient and given | reject("eq", 2) | list
% set sums = [(0, value)] if not is_gradient else [(1, key), (2, value)] if by_sources else [(0, key)]
% set sums = sums | selectattr("0", "in", given) | list
{# Unrolling keeps arrays in a GPU's registers, and only lengthens a CPU driver's build. #}
% set unroll = "SHORT_LOOP" if is_clang else "#pragma unroll"

% macro each_row()
{{ unroll }}
for (int i = 0; i < EACH; i++) {
    {{ caller() | trim }}
}
% endmacro

% macro each_element(count="EACH")
% set body = caller()
% call each_row()
{{ unroll }}
for (int j = 0; j < {{ count }}; j++) {
    {{ body | trim }}
}
% endcall
% endmacro

{# A pair past either end repeats the last. #}
% macro each_pair()
% set body = caller()
% call each_element()
const {{ index }} own = first_own + y + SIDE * i, other = first_other + x + SIDE * j;
const {{ index }} {{ owns[:-1] }} = min(own, {{ owns }} - 1), {{ others[:-1] }} = min(other, {{ others }} - 1);
const bool exists = own < {{ owns }} && other < {{ others }};
{{ body | trim }}
% endcall
% endmacro

{# Sources meet the targets of every head in their group. #}
% macro each_visit(first, count)
for (int visit = 0, count = {{ count }}; visit < count{{ " * sharers" if by_sources }}; visit++) {
    const int block = {{ first }} + visit % count;
    const {{ index }} first_other = ({{ index }})block * BLOCK;
    const {{ index }} {{ other_head }} = {{ "group * sharers + visit / count" if by_sources else "head / sharers" }};
    {{ caller() | trim }}
}
% endmacro

{% macro at_pair(tensor) %}{{ tensor.at("example", "head", "target", "source") }}{% endmacro %}

{% macro hides(step, operands) -%}
{% if step.change == Change.ORDER -%}
(*{{ at_pair(operands[0]) }} {{ ">" if step.keeps else "<=" }} *{{ at_pair(operands[1]) }})
{%- else -%}
(*{{ at_pair(operands[0]) }} {{ "==" if step.keeps else "!=" }} 0)
{%- endif %}
{%- endmacro %}

{% macro exponential(x) %}({{ x }} < -87.0f ? 0.0f : own_exp_float({{ x }})){% endmacro %}

{# Defines `products`: each of its own rows of one tensor times each other row of another. #}
% macro by_pair(products, of_targets, of_sources)
% set mine, theirs = (of_sources, of_targets) if by_sources else (of_targets, of_sources)
float {{ products }}[EACH][EACH];
% call each_element()
{{ products }}[i][j] = 0;
% endcall
for (int first = 0; first < {{ mine.depth }}; first += SIDE) {
    barrier(CLK_LOCAL_MEM_FENCE);
    % call each_row()
    const int row = y + SIDE * i, k = first + x;
    left[x][row] = k < {{ mine.depth }} ? {{ mine.floats(mine.at("example", "min(first_own + row, %s - 1)" % owns, own_head) ~ " + k") }} : 0;
    right[x][row] = k < {{ mine.depth }} ? {{ theirs.floats(theirs.at("example", "min(first_other + row, %s - 1)" % others, other_head) ~ " + k") }} : 0;
    % endcall
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < SIDE; k++) {
        % call each_element()
        {{ products }}[i][j] = fma(left[k][y + SIDE * i], right[k][x + SIDE * j], {{ products }}[i][j]);
        % endcall
    }
}
% endmacro

{# Adds to a result's sums the other rows of a tensor, times their weights. #}
% macro add_weighted(result, weights, tensor)
barrier(CLK_LOCAL_MEM_FENCE);
% call each_element()
tile[y + SIDE * i][x + SIDE * j] = {{ weights }}[i][j];
% endcall
barrier(CLK_LOCAL_MEM_FENCE);
for (int k = 0; k < BLOCK && first_other + k < {{ others }}; k++) {
    {{ tensor.pointer }}row = {{ tensor.at("example", "first_other + k", other_head) }};
    % call each_element("COLUMNS%d" % result)
    sums{{ result }}[i][j] = fma(tile[y + SIDE * i][k], {{ tensor.floats("row + min(x + SIDE * j, %d)" % (tensor.depth - 1)) }}, sums{{ result }}[i][j]);
    % endcall
}
% endmacro

{# Gives every item of a row what `combine` makes of their `values`. #}
% macro over_row(values, combine)
barrier(CLK_LOCAL_MEM_FENCE);
% call each_row()
tile[y + SIDE * i][x] = {{ values }}[i];
% endcall
barrier(CLK_LOCAL_MEM_FENCE);
% call each_row()
{{ values }}[i] = tile[y + SIDE * i][0];
for (int k = 1; k < SIDE; k++) {{ values }}[i] = {{ combine % (values ~ "[i]", "tile[y + SIDE * i][k]") }};
% endcall
% endmacro

enum { SIDE = {{ side }}, EACH = {{ each }}, BLOCK = SIDE * EACH };
local float left[SIDE][BLOCK + 1], right[SIDE][BLOCK + 1], tile[BLOCK][BLOCK + 1];
const int x = get_local_id(0) % SIDE, y = get_local_id(0) / SIDE;
const {{ index }} job = get_group_id(0), blocks = ({{ owns }} + BLOCK - 1) / BLOCK, sharers = heads / groups;
const {{ index }} first_own = job % blocks * BLOCK, {{ own_head }} = job / blocks % {{ own_head }}s, example = job / blocks / {{ own_head }}s;
const {{ index }} other_blocks = ({{ others }} + BLOCK - 1) / BLOCK;
% for result, tensor in sums
enum { COLUMNS{{ result }} = ({{ tensor.depth }} + SIDE - 1) / SIDE };
float sums{{ result }}[EACH][COLUMNS{{ result }}];
% call each_element("COLUMNS%d" % result)
sums{{ result }}[i][j] = 0;
% endcall
% endfor
% if not is_gradient
float largest[EACH], totals[EACH];
% call each_row()
largest[i] = -FLT_MAX, totals[i] = 0;
% endcall
% endif
% set final_masks = steps[steps | length - final_steps:] | selectattr("0.hides") | list if 3 not in given else []
% if final_masks
// Blocks that are wholly hidden are dropped from both ends.
local int first_seen, last_seen;
if (!x && !y) first_seen = other_blocks, last_seen = -1;
barrier(CLK_LOCAL_MEM_FENCE);
int earliest = other_blocks, latest = -1;
% call each_visit("0", "other_blocks")
% call each_pair()
if (true{% for step, operands in final_masks %} && !{{ hides(step, operands) }}{% endfor %}) earliest = min(earliest, block), latest = max(latest, block);
% endcall
% endcall
atomic_min(&first_seen, earliest), atomic_max(&last_seen, latest);
barrier(CLK_LOCAL_MEM_FENCE);
% endif
% call each_visit(*(("first_seen", "max(last_seen + 1 - first_seen, 0)") if final_masks else ("0", "other_blocks")))
    {{ by_pair("scores", query, key) }}
    {{ by_pair("of_weights", grad, value) if needs_scores }}
    float gains[EACH][EACH];
    % call each_pair()
    float score = scores[i][j], slope = 1;
    % for step, operands in steps
    % if step.change == Change.SCALE
    const float scale{{ loop.index0 }} = {{ operands[0].floats(at_pair(operands[0])) }};
    score *= scale{{ loop.index0 }}, slope *= scale{{ loop.index0 }};
    % elif step.change == Change.TANH
    score = {{ tanh("score") }}, slope *= 1.0f - score * score;
    % elif step.change == Change.BIAS
    score += {{ operands[0].floats(at_pair(operands[0])) }};
    % else
    if {{ hides(step, operands) }} score = {{ number(step.fill) }}, slope = 0;
    % endif
    % endfor
    % if dropout
    const uint word = philox(*{{ at_pair(dropout.starts) }} + source, *{{ dropout.runs.at() }}, *{{ dropout.key.at() }});
    const bool is_kept = (float)(word >> {{ 32 - uniform_bits }}) < {{ dropout.share.floats(dropout.share.at()) }} * {{ 2 ** uniform_bits }}.0f;
    % endif
    gains[i][j] = {{ "is_kept ? %s : 0" % dropout.gain.floats(dropout.gain.at()) if dropout else "1" }};
    % if is_gradient
    score -= *{{ at_pair(saved_largest) }};
    const float weight = exists ? {{ exponential("score") }} * *{{ at_pair(saved_inverse) }} : 0;
    scores[i][j] = weight * gains[i][j];
    % if needs_scores
    const float mean = ((global const float *)scratch)[(example * heads + head) * targets + target];
    const float of_score = weight * (of_weights[i][j] * gains[i][j] - mean);
    of_weights[i][j] = of_score * slope;
    {{ "if (exists) *%s = of_score;" % at_pair(results[3]) if 3 in given }}
    % endif
    % else
    scores[i][j] = other < sources ? score : -INFINITY;
    % endif
    % endcall
    % if is_gradient
    {{ add_weighted(0, "of_weights", key) if 0 in given }}
    {{ add_weighted(1, "of_weights", query) if 1 in given }}
    {{ add_weighted(2, "scores", grad) if 2 in given }}
    % else
    float highest[EACH], shrink[EACH];
    % call each_element()
    highest[i] = fmax(j ? highest[i] : largest[i], scores[i][j]);
    % endcall
    {{ over_row("highest", "fmax(%s, %s)") }}
    % call each_row()
    shrink[i] = {{ exponential("largest[i] - highest[i]") }};
    largest[i] = highest[i], totals[i] *= shrink[i];
    % endcall
    % call each_element()
    const float weight = {{ exponential("scores[i][j] - highest[i]") }};
    totals[i] += weight, scores[i][j] = weight * gains[i][j];
    % endcall
    % if 0 in given
    % call each_element("COLUMNS0")
    sums0[i][j] *= shrink[i];
    % endcall
    {{ add_weighted(0, "scores", value) }}
    % endif
    % endif
% endcall
% if not is_gradient
{{ over_row("totals", "%s + %s") }}
% call each_row()
const {{ index }} target = first_own + y + SIDE * i;
totals[i] = 1.0f / {{ "(totals[i] < 0.5f ? 0.5f : totals[i])" if is_safe else "totals[i]" }};
% for result, statistic in ((1, "largest"), (2, "totals")) if result in given
if (!x && target < targets) *{{ results[result].at("example", "head", "target") }} = {{ statistic }}[i];
% endfor
% endcall
% endif
% for result, tensor in sums
% call each_element("COLUMNS%d" % result)
const {{ index }} own = first_own + y + SIDE * i, k = x + SIDE * j;
if (own < {{ owns }} && k < {{ tensor.depth }}) {{ results[result].at("example", "own", own_head) }}[k] = sums{{ result }}[i][j]{{ " * totals[i]" if not is_gradient }};
% endcall
% endfor
