{# What the CPU's depthwise kernels share. cpu/depthwise.py gives the method. #}
% import "cpu_tile.cl" as cpu with context
% set y, x = patches.y, patches.x

% macro declarations()
{{ cpu.declarations() }}
enum { BLOCK = {{ block }}, TAPS_Y = {{ y.taps }}, TAPS_X = {{ x.taps }} };
const long source_height = {{ sized(y.sources, "source_height") }}, source_width = {{ sized(x.sources, "source_width") }};
const long image_height = {{ sized(y.pixels, "image_height") }}, image_width = {{ sized(x.pixels, "image_width") }};
const long cell_height = {{ sized(cell.height, "cell_height") }}, cell_width = {{ sized(cell.width, "cell_width") }};
const long columns = {{ sized(columns, "columns") }}, pitch = {{ sized(cell.pitch, "pitch") }};
const long down = (image_height + cell_height - 1) / cell_height, across = (image_width + cell_width - 1) / cell_width;
const long cells = images * down * across;
vec strip[{{ room }}][BLOCK] ALIGNED;
{%- endmacro %}

{# Declares a cell's pixels, and the source's pixel (top, left) with which its strip begins. #}
% macro open_cell()
const long image = cell / across / down, first_y = cell / across % down * cell_height, first_x = cell % across * cell_width;
const long end_y = min(first_y + cell_height, image_height), end_x = min(first_x + cell_width, image_width);
const long top = max(first_y * {{ y.stride }} - ({{ y.before }}), 0L) / {{ y.spacing }};
const long bottom = min(((end_y - 1) * {{ y.stride }} + ({{ (y.taps - 1) * y.dilation - y.before }})) / {{ y.spacing }} + 1, source_height);
const long left = first_x * {{ x.stride }} / {{ x.spacing }} + ({{ -x.before // x.spacing }});
// Where this cell's part of the next row of cells begins, in the result's order and the source's.
const long part = first_x * (end_y - first_y);
long ahead = ((image * image_height + end_y) * image_width + part) * columns;
long source_ahead = ((image * source_height + bottom) * source_width + part * {{ y.stride * x.stride }} / {{ y.spacing * x.spacing }}) * columns;
{%- endmacro %}

{# The first channel of a block's vector. The last steps back, so that every lane exists. #}
{% macro start(vector) %}min(first_column + ({{ vector }}) * LANES, end_column - LANES){% endmacro %}

{#
  Asks for one block's worth of the next row of cells, in the source and in these buffers.
  Memory is twice as fast in its own order as in that of the blocks.
#}
% macro fetch_ahead(buffers)
% set size, line = block * tile.lanes, 64 // itemsize
% set source_size = size * ([y.stride * x.stride, 4] | min) // (y.spacing * x.spacing)
% for buffer in buffers
% for offset in range(0, size, line)
PREFETCH({{ buffer }} + ahead + {{ offset }});
% endfor
% endfor
% for offset in range(0, source_size, line)
PREFETCH({{ a }} + source_ahead + {{ offset }});
% endfor
ahead += run, source_ahead += run * {{ y.stride * x.stride }} / {{ y.spacing * x.spacing }};
{%- endmacro %}

{# Copies a block's channels of one pixel of an operand. #}
% macro copy(vectors, operand, buffer, pixel)
#pragma unroll
for (int v = 0; v < BLOCK; v++) {{ vectors }}[v] = {{ operand.load("%s + (%s) * columns + %s" % (buffer, pixel, start("v")), tile.lanes) }};
{%- endmacro %}

% macro fill_strip()
const ulong run = min(end_column - first_column, (long)BLOCK * LANES);
for (long source_y = top; source_y < bottom; source_y++) {
    SHORT_LOOP
    for (long s = 0; s < pitch; s++) {
        vec *vectors = strip[(source_y - top) * pitch + s];
        const long source = (image * source_height + source_y) * source_width + left + s;
        if ((ulong)(left + s) < source_width) {
            {{ copy("vectors", from_a, a, "source") }}
        } else {
            #pragma unroll
            for (int v = 0; v < BLOCK; v++) vectors[v] = 0;
        }
    }
}
{%- endmacro %}

{# Declares the `line` of the strip that row i of the taps reads for row y, unless there is none. #}
% macro find_line()
const long place = y * {{ y.stride }} + i * {{ y.dilation }} - ({{ y.before }});
if ((ulong)place >= source_height * {{ y.spacing }}{{ " || (ulong)place % " ~ y.spacing if y.spacing > 1 }}) continue;
const vec *line = strip[((ulong)place / {{ y.spacing }} - top) * pitch];
{%- endmacro %}
