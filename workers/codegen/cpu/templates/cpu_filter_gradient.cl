% import "cpu_tile.cl" as cpu with context
% import "patches.cl" as image with context
% set is_whole = "k < count / TERMS" if from_a.packing.terms > 1 else ""
% macro add_tile(term)
const int height = used - top;
const vec *panel = panels[p];
% call(high) cpu.with_tile()
{{ cpu.accumulate("depth", term, "panel[k * VECTORS + v]", high) }}
{{ cpu.each("sums[slots[top + r]][p * VECTORS + v] += tile[r][v]", high) }}
% endcall
% endmacro
// A work-item owns a block of the result, and a split of the pixels of every region. It packs the
// gradients of DEPTH pixels into panels, and adds their share to the rows that the region uses.
{{ cpu.declarations() }}
global const {{ from_a.element }} *a = {{ a }};
global const {{ from_b.element }} *b = {{ b }};
enum { DEPTH = {{ depth }}, PANELS = {{ panels }}, KEPT_ROWS = {{ kept_rows }}, TERMS = {{ from_a.packing.terms }} };
{{ image.declarations() }}

const long group = id2 / splits, split = id2 % splits;
const long first_column = group * group_columns + id0 * block_columns, first_row = id1 * block_rows;
const int width = min(block_columns, group_columns - id0 * block_columns);
a += group * channels;
const int rows = min(block_rows, taps_y * taps_x * channels - first_row);

vec panels[PANELS][DEPTH * VECTORS];
% if from_a.dtype.is_half
// Whole tiles and whole vectors, of any size that is in use.
enum { STRIP = 48 };
scalar strip[DEPTH * STRIP] ALIGNED;
for (int k = 0; k < DEPTH * STRIP; k += LANES) vstore{{ tile.lanes }}((vec)0, 0, strip + k);
% endif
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
    for (long k0 = first; k0 < end; k0 += DEPTH * TERMS) {
        const int count = min((long)DEPTH * TERMS, end - k0), depth = (count + TERMS - 1) / TERMS;
        long sources[DEPTH * TERMS];
        for (int k = 0; k < depth; k++) {
            long pixel[TERMS];
            #pragma unroll
            for (int t = 0; t < TERMS; t++) {
                sources[k * TERMS + t] = ({{ image.source_pixel() }}) * pitch;
                pixel[t] = {{ image.result_pixel() }};
                {{ cpu.fetch("a + sources[k * TERMS + t] + offsets[used - 1] - newest + 1", "newest", from_a) }}
                {{ image.advance() }}
            }
            global const {{ from_b.element }} *line = b + pixel[0] * columns + first_column;
            const long apart = {{ "(pixel[1] - pixel[0]) * columns" if from_b.packing.terms > 1 else "columns" }};
            {{ cpu.pack_line("apart", from_b, is_whole) }}
        }
        % if from_a.dtype.is_half
        // Half-precision patches are packed too, a few tiles' rows at a time.
        for (int next = 0; next < used; next += STRIP) {
            for (int r = 0; r < min((int)STRIP, used - next); r += LANES) {
                const long *places = offsets + next + r;
                const bool is_run = next + r + LANES <= used && places[LANES - 1] - places[0] == LANES - 1;
                for (int k = 0; k < depth; k++) {
                    global const {{ from_a.element }} *line = a + sources[k * TERMS];
                    const long apart = sources[k * TERMS + TERMS - 1] - sources[k * TERMS];
                    if (is_run) {
                        vstore{{ tile.lanes }}({{ from_a.across("line + places[0]", tile.lanes, "apart", is_whole) }}, 0, strip + k * STRIP + r);
                        continue;
                    }
                    SHORT_LOOP
                    for (int j = 0; j < LANES; j++) {
                        strip[k * STRIP + r + j] = next + r + j < used ? {{ from_a.across("line + places[j]", 1, "apart", is_whole) }} : 0;
                    }
                }
            }
            for (int p = 0; p * PANEL < width; p++) {
                for (int top = next; top < min(next + STRIP, used); top += TILE_ROWS) {
                    const scalar *lines = strip + top - next;
                    {{ add_tile("lines[k * STRIP + r]") | indent(20) }}
                }
            }
        }
        % else
        for (int p = 0; p * PANEL < width; p++) {
            for (int top = 0; top < used; top += TILE_ROWS) {
                global const scalar *lines[TILE_ROWS];
                #pragma unroll
                for (int r = 0; r < TILE_ROWS; r++) lines[r] = a + offsets[top + r];
                {{ add_tile("lines[r][sources[k]]") | indent(16) }}
            }
        }
        % endif
    }
}

for (int r = 0; r < rows; r++) {
    const long row = first_row + r;
    {{ cpu.store_row("sums[r]") | trim }}
}
