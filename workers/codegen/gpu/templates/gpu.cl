{#
  The tiled product that all the GPU kernels extend. They say where its operands lie:

  prologue      sets `rows`, `inner`, `columns`, `group_columns` and `group` for the product numbered `layer`
  find_a        sets `at` for a[m, k]
  find_b        sets `at` for b[k, n]
  find_row      sets `row` of the result for m, and may `continue` to skip it

  For an operand among the `bounded`, they also say whether it is `inside` the buffer, and for the
  one that is `pooled`, which `corner` of a window the pixel is.
#}
{#
  Which run of a tile an item's load t is. Neighbours take neighbouring runs. Along the sum they take
  eight terms of each line, since more would meet in one bank when they are stored across the tile.
#}
% macro place(operand, edge)
const uint element = (item + t * ITEMS) * {{ operand.run }};
% if operand.along_inner
const int step = element % 8 + element / (8 * {{ edge }}) * 8, line = element / 8 % {{ edge }};
% else
const int step = element / {{ edge }}, line = element % {{ edge }};
% endif
% endmacro
{% macro vector(run) %}{{ scalar }}{{ run if run > 1 }}{% endmacro %}
% macro fetch(name, operand, edge, line, first, end, find)
#pragma unroll
for (int t = 0; t < {{ name | upper }}_LOADS; t++) {
    {{ place(operand, edge) }}
    // Lines past the last repeat an earlier run, and are never stored.
    const {{ index }} {{ line }} = min({{ first }} + line, {{ end }} - {{ 1 if operand.along_inner else operand.run }}), k = k0 + step;
    {{ find | trim }}
    const bool exists = {{ "inside && " if name in bounded }}k < end_k;
    next_{{ name }}[t] = exists ? *(global const {{ vector(operand.run) }} *)({{ name }} + at) : ({{ vector(operand.run) }})0;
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
    ((local scalar *){{ name }}_tile[side][step + {{ lane }}])[line] = next_{{ name }}[t].s{{ lane }};
    % endfor
    % else
    ((local {{ vector(operand.run) }} *){{ name }}_tile[side][step])[line{{ " / %d" % operand.run if operand.run > 1 }}] = next_{{ name }}[t];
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
// A work-group owns a tile of the result and walks along the sum, DEPTH terms at a time, through
// two pairs of tiles in local memory. Each work-item keeps 4 x 4 squares of sums in registers. It
// fetches the next pair while it multiplies the present one, so each round needs one barrier.
typedef {{ scalar }} scalar;
typedef {{ scalar }}4 vec4;
global const scalar *a = {{ a }}, *b = {{ b }};
enum { ITEMS_X = {{ tile.items_x }}, ITEMS_Y = {{ tile.items_y }}, QUADS_X = {{ tile.quads_x }}, QUADS_Y = {{ tile.quads_y }}, DEPTH = {{ tile.depth }} };
enum { ITEMS = ITEMS_X * ITEMS_Y, WIDTH = 4 * QUADS_X * ITEMS_X, HEIGHT = 4 * QUADS_Y * ITEMS_Y };
enum { A_LOADS = HEIGHT * DEPTH / ITEMS / {{ a_loads.run }}, B_LOADS = WIDTH * DEPTH / ITEMS / {{ b_loads.run }} };
// The spare quad spreads a column of a tile over the banks of local memory.
local vec4 a_tile[2][DEPTH][HEIGHT / 4 + 1], b_tile[2][DEPTH][WIDTH / 4 + 1];

// Groups are counted along one dimension only, since GPUs allow few along the others. They go down
// bands of eight tiles, so that those which run together share their operands in the cache.
const {{ index }} tiles_x = ({{ sized(group_columns, "columns") }} + WIDTH - 1) / WIDTH, tiles = tiles_x * tiles_y;
const {{ index }} number = get_group_id(0), split = number / tiles % splits, layer = number / tiles / splits;
const {{ index }} band = number % tiles / (8 * tiles_x) * 8, within = number % tiles % (8 * tiles_x);
const {{ index }} band_tiles = min(tiles_y - band, ({{ index }})8);
const {{ index }} left = within / band_tiles * WIDTH, top = (band + within % band_tiles) * HEIGHT;
{% block prologue %}{% endblock %}

const {{ index }} span = ((inner + {{ split_step - 1 }}) / {{ split_step }} + splits - 1) / splits * {{ split_step }};
const {{ index }} first_k = split * span, end_k = min(first_k + span, inner);
// Thirty-two neighbours cover 4 x 8 quads, so each load from a tile is one pass over its banks.
enum { ACROSS = {{ [tile.items_x, 8] | min }} };
const uint item = (uint)get_local_id(0) % ITEMS;
const int item_x = item / (ACROSS * ITEMS_Y) * ACROSS + item % ACROSS, item_y = item / ACROSS % ITEMS_Y;

vec4 sums[4 * QUADS_Y][QUADS_X];
{{ each("sums[r][v] = 0") }}
% if long_sum
// They are seldom used, and would otherwise take as many registers again.
volatile vec4 totals[4 * QUADS_Y][QUADS_X];
{{ each("totals[r][v] = 0") }}
% endif

// Each round fetches the tiles at k0 and multiplies those before them.
int side = 0;
for ({{ index }} k0 = first_k; k0 < end_k + DEPTH; k0 += DEPTH, side ^= 1) {
    {{ vector(a_loads.run) }} next_a[A_LOADS];
    {{ vector(b_loads.run) }} next_b[B_LOADS];
    {{ fetch("a", a_loads, "HEIGHT", "m", "top", "rows", self.find_a()) }}
    {{ fetch("b", b_loads, "WIDTH", "n", "left", "group_columns", self.find_b()) }}

    if (k0 > first_k) {
        local const vec4 *from_a = a_tile[side ^ 1][0] + item_y, *from_b = b_tile[side ^ 1][0] + item_x;
        {# A CPU that stands in for a GPU builds a loop much sooner than its unrolled text. #}
        #pragma unroll {{ 2 if is_clang else tile.depth }}
        for (int step = 0; step < DEPTH; step++) {
            vec4 a_quads[QUADS_Y], b_quads[QUADS_X];
            #pragma unroll
            for (int q = 0; q < QUADS_Y; q++) a_quads[q] = from_a[step * (HEIGHT / 4 + 1) + q * ITEMS_Y];
            #pragma unroll
            for (int v = 0; v < QUADS_X; v++) b_quads[v] = from_b[step * (WIDTH / 4 + 1) + v * ITEMS_X];
            #pragma unroll
            for (int q = 0; q < QUADS_Y; q++) {
                #pragma unroll
                for (int v = 0; v < QUADS_X; v++) {
                    % for lane in range(4)
                    % set sum = "sums[4 * q + %d][v]" % lane
                    {{ sum }} = {{ multiply_add("(vec4)a_quads[q].s%d" % lane, "b_quads[v]", sum) }};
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
