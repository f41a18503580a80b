% import "cpu_tile.cl" as cpu with context
% import "patches.cl" as image with context
// A work-item owns a block of the result, and a split of the pixels of every region. It packs the
// gradients of DEPTH pixels into panels, and adds their share to the rows that the region uses.
{{ cpu.declarations() }}
global const scalar *a = {{ a }}, *b = {{ b }};
enum { DEPTH = {{ depth }}, PANELS = {{ panels }}, KEPT_ROWS = {{ kept_rows }} };
{{ image.declarations() }}

const long group = id2 / splits, split = id2 % splits;
const long first_column = group * group_columns + id0 * block_columns, first_row = id1 * block_rows;
const int width = min(block_columns, group_columns - id0 * block_columns);
a += group * channels;
const int rows = min(block_rows, taps_y * taps_x * channels - first_row);

vec panels[PANELS][DEPTH * VECTORS];
// The spare row takes the sums of the rows that pad a tile.
vec sums[KEPT_ROWS + 1][PANELS * VECTORS];
for (int r = 0; r <= rows; r++) {
    for (int v = 0; v < PANELS * VECTORS; v++) sums[r][v] = 0;
}

for (int region = 0; region < REGIONS; region++) {
    {{ image.open_region() }}
    // The rows whose taps meet the image in this region, and where in a patch each one reads.
    int slots[KEPT_ROWS + TILE_ROWS], used = 0;
    long offsets[KEPT_ROWS + TILE_ROWS];
    for (int r = 0; r < rows; r++) {
        const int tap = (first_row + r) / channels, i = tap / taps_x - down.tap, j = tap % taps_x - across.tap;
        if (i < 0 || i >= down.taps || j < 0 || j >= across.taps) continue;
        offsets[used] = (i * tap_stride_y * source_width + j * tap_stride_x) * pitch + (first_row + r) % channels;
        slots[used++] = r;
    }
    if (used == 0) continue;
    for (int r = used; r < used + TILE_ROWS; r++) offsets[r] = offsets[0], slots[r] = rows;

    // Earlier pixels have brought all but the last tap's values into the cache.
    const int newest = min(channels, (long)used);
    const long pixels = images * down.pixels * across.pixels;
    const long first = pixels * split / splits, end = pixels * (split + 1) / splits;
    {{ image.seek("first") }}
    for (long k0 = first; k0 < end; k0 += DEPTH) {
        const int depth = min((long)DEPTH, end - k0);
        long sources[DEPTH];
        for (int k = 0; k < depth; k++) {
            sources[k] = ({{ image.source_pixel() }}) * pitch;
            const long pixel = {{ image.result_pixel() }};
            global const scalar *line = b + pixel * columns + first_column;
            {{ cpu.pack_line() }}
            {{ cpu.fetch("a + sources[k] + offsets[used - 1] - newest + 1", "newest") }}
            {{ image.advance() }}
        }
        for (int p = 0; p * PANEL < width; p++) {
            const vec *panel = panels[p];
            for (int top = 0; top < used; top += TILE_ROWS) {
                const int height = used - top;
                global const scalar *lines[TILE_ROWS];
                #pragma unroll
                for (int r = 0; r < TILE_ROWS; r++) lines[r] = a + offsets[top + r];
                % call(high) cpu.with_tile()
                {{ cpu.accumulate("depth", "lines[r][sources[k]]", "panel[k * VECTORS + v]", high) }}
                {{ cpu.each("sums[slots[top + r]][p * VECTORS + v] += tile[r][v]", high) }}
                % endcall
            }
        }
    }
}

for (int r = 0; r < rows; r++) {
    const long row = first_row + r;
    {{ cpu.store_row("sums[r]") | trim }}
}
