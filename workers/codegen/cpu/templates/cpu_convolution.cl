% import "cpu_tile.cl" as cpu with context
% import "patches.cl" as image with context
% set adjacent = patches.x.tap_step == 1 and patches.x.source_step == 1 and patches.groups == 1
// A work-item owns some panels of the filters, and a share of the pixels of every region. A tile's
// rows are pixels of one region, so they use the same taps and read the image where it lies.
{{ cpu.declarations() }}
global const {{ from_a.element }} *a = {{ a }};
{{ image.declarations() }}

const long group = id2, first_column = group * group_columns + id1 * block_columns;
const int width = min(block_columns, group_columns - id1 * block_columns);
a += group * channels;
enum { TERMS = {{ from_a.packing.terms }} };
const long steps = channels / TERMS, panel_size = taps_y * taps_x * steps * PANEL;
global const scalar *panels = (global const scalar *)scratch
    + (group * ((group_columns + PANEL - 1) / PANEL) + id1 * block_columns / PANEL) * panel_size;
vec sums[TILE_ROWS][{{ panels }} * VECTORS];

for (int region = 0; region < REGIONS; region++) {
    {{ image.open_region() }}
    const long pixels = images * down.pixels * across.pixels;
    const long tiles = (pixels + TILE_ROWS - 1) / TILE_ROWS;
    // Regions too small to share would otherwise all fall to the same work-item.
    const long share = tiles < shares ? (id0 + region) % shares : id0;
    const long first = tiles * share / shares * TILE_ROWS;
    const long end = min(tiles * (share + 1) / shares * TILE_ROWS, pixels);
    {{ image.seek("first") }}

    for (long top = first; top < end; top += TILE_ROWS) {
        const int height = min((long)TILE_ROWS, end - top);
        long sources[TILE_ROWS], rows[TILE_ROWS];
        #pragma unroll
        for (int r = 0; r < TILE_ROWS; r++) {
            // Rows past the last pixel repeat it, and are never stored.
            sources[r] = ({{ image.source_pixel() }}) * pitch;
            rows[r] = {{ image.result_pixel() }};
            if (top + r + 1 < end) {
                {{ image.advance() }}
            }
        }
        for (int p = 0; p * PANEL < width; p++) {
            {{ cpu.fetch_results("rows[r]") }}
            % call(high) cpu.with_tile()
            % if long_sum
            {{ cpu.each("sums[r][p * VECTORS + v] = 0", high) }}
            % endif
            for (int i = 0; i < down.taps; i++) {
                % if adjacent
                // Adjacent taps read adjacent pixels, so a row of them is one run.
                const long j = 0, run = across.taps * steps;
                % else
                const long run = steps;
                for (long j = 0; j < across.taps; j++) {
                % endif
                const long tap = (down.tap + i * tap_step_y) * taps_x + across.tap + j * tap_step_x;
                global const vec *filters = (global const vec *)(panels + p * panel_size + tap * steps * PANEL);
                global const {{ from_a.element }} *values = a + (i * tap_stride_y * source_width + j * tap_stride_x) * pitch;
                {{ cpu.accumulate("run", from_a.along("values + sources[r] + k * TERMS", 1), "filters[k * VECTORS + v]", high, patches.channels >= 8) }}
                % if not adjacent
                }
                % endif
                % if long_sum
                // Short sums, added up, round less than one long one.
                {{ cpu.each("sums[r][p * VECTORS + v] += tile[r][v], tile[r][v] = 0", high) }}
                % endif
            }
            % if not long_sum
            {{ cpu.each("sums[r][p * VECTORS + v] = tile[r][v]", high) }}
            % endif
            % endcall
        }
        for (int r = 0; r < height; r++) {
            const long row = rows[r];
            {{ cpu.store_row("sums[r]") | trim }}
        }
    }
}
