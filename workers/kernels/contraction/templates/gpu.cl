{#
  The tiled product that all the GPU kernels extend. They say where its operands lie:

  prologue      sets `rows`, `inner`, `columns`, `group_columns` and `group` for the product numbered `layer`
  find_a        sets `at` for a[m, k]
  find_b        sets `at` for b[k, n]
  find_row      sets `row` of the result for m, and may `continue` to skip it

  For an operand among the `bounded`, they also say whether it is `inside` the buffer, and for the
  one that is `pooled`, which `corner` of a window the pixel is.
#}
% macro place(operand, edge)
const int {{ "step" if operand.along_inner else "line" }} = (item + t * ITEMS) * {{ operand.run }} % {{ "DEPTH" if operand.along_inner else edge }};
const int {{ "line" if operand.along_inner else "step" }} = (item + t * ITEMS) * {{ operand.run }} / {{ "DEPTH" if operand.along_inner else edge }};
{%- endmacro %}
{% macro vector(run) %}{{ scalar }}{{ run if run > 1 }}{% endmacro %}
% macro fetch(name, operand, edge, line, first, end, find)
#pragma unroll
for (int t = 0; t < {{ name | upper }}_LOADS; t++) {
    {{ place(operand, edge) }}
    const {{ index }} {{ line }} = {{ first }} + line, k = k0 + step;
    {{ find | trim }}
    const bool exists = {{ "inside && " if name in bounded }}{{ line }} < {{ end }} && k < end_k;
    const {{ vector(operand.run) }} value = *(global const {{ vector(operand.run) }} *)({{ name }} + (exists ? at : 0));
    next_{{ name }}[t] = exists ? value : ({{ vector(operand.run) }})0;
    % if name == pooled
    % set lanes = operand.run if operand.run > 1 else ""
    const {{ mask_type }}{{ lanes }} winner = convert_{{ mask_type }}{{ lanes }}(*(global const uchar{{ lanes }} *)({{ winners }} + (exists ? at : 0)));
    next_{{ name }}[t] = winner == corner ? next_{{ name }}[t] : ({{ vector(operand.run) }})0;
    % endif
}
{%- endmacro %}
% macro share(name, operand, edge)
#pragma unroll
for (int t = 0; t < {{ name | upper }}_LOADS; t++) {
    {{ place(operand, edge) }}
    % if operand.along_inner and operand.run > 1
    % for lane in range(operand.run)
    ((local scalar *){{ name }}_tile[step + {{ lane }}])[line] = next_{{ name }}[t].s{{ lane }};
    % endfor
    % else
    ((local {{ vector(operand.run) }} *){{ name }}_tile[step])[line{{ " / %d" % operand.run if operand.run > 1 }}] = next_{{ name }}[t];
    % endif
}
{%- endmacro %}
% macro each(statement)
#pragma unroll
for (int r = 0; r < 4 * QUADS_Y; r++) {
    #pragma unroll
    for (int v = 0; v < QUADS_X; v++) {{ statement }};
}
{%- endmacro %}
// A work-group owns a block of the result and walks along the sum, DEPTH terms at a time, through
// local memory. Each work-item keeps 4 x 4 squares of sums in registers, and fetches the next tiles
// while it multiplies the present ones.
typedef {{ scalar }} scalar;
typedef {{ scalar }}4 quad;
global const scalar *a = {{ a }}, *b = {{ b }};
enum { ITEMS_X = {{ block.items_x }}, ITEMS_Y = {{ block.items_y }}, QUADS_X = {{ block.quads_x }}, QUADS_Y = {{ block.quads_y }}, DEPTH = {{ block.depth }} };
enum { ITEMS = ITEMS_X * ITEMS_Y, WIDTH = 4 * QUADS_X * ITEMS_X, HEIGHT = 4 * QUADS_Y * ITEMS_Y };
enum { A_LOADS = HEIGHT * DEPTH / ITEMS / {{ a_loads.run }}, B_LOADS = WIDTH * DEPTH / ITEMS / {{ b_loads.run }} };
// The spare quad spreads a column of a tile over the banks of local memory.
local quad a_tile[DEPTH][HEIGHT / 4 + 1], b_tile[DEPTH][WIDTH / 4 + 1];

// Groups are counted along one dimension only, since GPUs allow few along the others.
const {{ index }} number = get_group_id(0), blocks_x = ({{ sized(group_columns, "columns") }} + WIDTH - 1) / WIDTH;
const {{ index }} left = number % blocks_x * WIDTH, top = number / blocks_x % blocks_y * HEIGHT;
const {{ index }} piece = number / blocks_x / blocks_y % pieces, layer = number / blocks_x / blocks_y / pieces;
{% block prologue %}{% endblock %}

const {{ index }} span = ((inner + DEPTH - 1) / DEPTH + pieces - 1) / pieces * DEPTH;
const {{ index }} first_k = piece * span, end_k = min(first_k + span, inner);
const int item = get_local_id(0), item_x = item % ITEMS_X, item_y = item / ITEMS_X;

quad sums[4 * QUADS_Y][QUADS_X];
{{ each("sums[r][v] = 0") }}
% if long_sum
quad totals[4 * QUADS_Y][QUADS_X];
{{ each("totals[r][v] = 0") }}
% endif

// Each round fetches the tiles at k0 and multiplies those before them.
for ({{ index }} k0 = first_k; k0 < end_k + DEPTH; k0 += DEPTH) {
    {{ vector(a_loads.run) }} next_a[A_LOADS];
    {{ vector(b_loads.run) }} next_b[B_LOADS];
    {{ fetch("a", a_loads, "HEIGHT", "m", "top", "rows", self.find_a()) }}
    {{ fetch("b", b_loads, "WIDTH", "n", "left", "group_columns", self.find_b()) }}

    if (k0 > first_k) {
        #pragma unroll 4
        for (int step = 0; step < DEPTH; step++) {
            #pragma unroll
            for (int q = 0; q < QUADS_Y; q++) {
                const quad from_a = a_tile[step][q * ITEMS_Y + item_y];
                #pragma unroll
                for (int v = 0; v < QUADS_X; v++) {
                    const quad from_b = b_tile[step][v * ITEMS_X + item_x];
                    % for lane in range(4)
                    % set sum = "sums[4 * q + %d][v]" % lane
                    {{ sum }} = {{ multiply_add("(quad)from_a.s%d" % lane, "from_b", sum) }};
                    % endfor
                }
            }
        }
    }
    % if long_sum
    // Short sums, added up, round less than one long one.
    if ((k0 - first_k) % 512 == 0) {
        {{ each("totals[r][v] += sums[r][v], sums[r][v] = 0") }}
    }
    % endif
    barrier(CLK_LOCAL_MEM_FENCE);
    {{ share("a", a_loads, "HEIGHT") }}
    {{ share("b", b_loads, "WIDTH") }}
    barrier(CLK_LOCAL_MEM_FENCE);
}
% if long_sum
{{ each("sums[r][v] += totals[r][v]") }}
% endif

% if is_ragged(4)
// The rows are not whole quads. Looping over a copy keeps the epilogue to one instance.
scalar results[16 * QUADS_Y * QUADS_X];
{{ each("vstore4(sums[r][v], r * QUADS_X + v, results)") }}
#pragma unroll 1
% else
#pragma unroll
% endif
for (int r = 0; r < 4 * QUADS_Y; r++) {
    const {{ index }} m = top + (r / 4 * ITEMS_Y + item_y) * 4 + r % 4;
    if (m >= rows) continue;
    {{ self.find_row() }}
    % if is_ragged(4)
    #pragma unroll 1
    for (int j = 0; j < 4 * QUADS_X; j++) {
        const {{ index }} n = left + (j / 4 * ITEMS_X + item_x) * 4 + j % 4, column = group * group_columns + n;
        if (n >= group_columns) break;
        {{ store("results[r * 4 * QUADS_X + j]", 1) }}
    }
    % else
    #pragma unroll
    for (int v = 0; v < QUADS_X; v++) {
        const {{ index }} n = left + (v * ITEMS_X + item_x) * 4, column = group * group_columns + n;
        if (n >= group_columns) continue;
        {{ store("sums[r][v]", 4) }}
    }
    % endif
}
{% if false %}{% block find_a %}{% endblock %}{% block find_b %}{% endblock %}{% block find_row %}{% endblock %}{% endif %}
