% import "cpu_tile.cl" as cpu with context
% import "matrices.cl" as matrices with context
// A work-item owns a block of the result. It packs DEPTH rows of b into panels, which stay in the
// second-level cache, and multiplies them by one tile of a's rows after another.
{{ cpu.declarations() }}
global const scalar *a = {{ a }}, *b = {{ b }};
enum { DEPTH = {{ depth }}, PANELS = {{ panels }} };
{{ matrices.sizes() }}
const long pass = {{ sized(pass, "pass") }};

const long first_column = id0 * block_columns;
const long first_row = id1 * block_rows, end_row = min(first_row + block_rows, rows);
% if is_split
const long matrix = id2 / splits, split = id2 % splits;
const long first_k = inner * split / splits, end_k = inner * (split + 1) / splits;
% else
const long matrix = id2, first_k = 0, end_k = inner;
% endif
const int width = min(block_columns, columns - first_column);
{{ matrices.select("matrix", ahead == "matrix") }}

vec panels[PANELS][DEPTH * VECTORS] ALIGNED;
vec sums[{{ kept_rows }}][PANELS * VECTORS] ALIGNED;
% if product.transpose_a
enum { STRIPS = 8 };
scalar strips[STRIPS][DEPTH * 8];
% endif
% if ahead
// While it multiplies, each tile asks for its share of the lines that will be packed or read next.
const long tiles = (end_row - first_row + TILE_ROWS - 1) / TILE_ROWS * ((width + PANEL - 1) / PANEL);
% endif
% if ahead == "matrix"
const long a_share = (a_height + tiles - 1) / tiles, b_share = (b_height + tiles - 1) / tiles;
% elif ahead
const long b_share = (pass + tiles - 1) / tiles;
% endif

for (long k0 = first_k; k0 < end_k; k0 += pass) {
    const int depth = min(pass, end_k - k0);
    % if product.transpose_b
    {{ cpu.pack_transposed("b_pitch") }}
    % else
    for (int k = 0; k < depth; k++) {
        global const scalar *line = b + (k0 + k) * b_pitch + first_column;
        {{ cpu.pack_line("b_pitch") }}
    }
    % endif

    % if ahead
    long tile_number = 0;
    % endif
    for (long top = first_row; top < end_row; top += TILE_ROWS) {
        const int height = min((long)TILE_ROWS, end_row - top);
        % if product.transpose_a
        const int strip = (top - first_row) / TILE_ROWS % STRIPS;
        if (strip == 0) {
            // Packing several tiles at once uses whole cache lines of a.
            const int count = min((long)STRIPS, (end_row - top + TILE_ROWS - 1) / TILE_ROWS);
            const int whole = clamp((rows - top - 8 + TILE_ROWS) / TILE_ROWS, 0L, (long)count);
            for (int k = 0; k < depth; k++) {
                global const scalar *line = a + (k0 + k) * a_pitch + top;
                {{ cpu.fetch("line + AHEAD * a_pitch", "STRIPS * TILE_ROWS + CACHE_LINE - 1") }}
                for (int s = 0; s < whole; s++) {
                    vstore8(vload8(0, line + s * TILE_ROWS), k, strips[s]);
                }
                for (int s = whole; s < count; s++) {
                    #pragma unroll
                    for (int r = 0; r < TILE_ROWS; r++) {
                        strips[s][k * 8 + r] = line[min((long)s * TILE_ROWS + r, rows - 1 - top)];
                    }
                }
            }
        }
        const scalar *lines = strips[strip];
        % else
        global const scalar *lines[TILE_ROWS];
        #pragma unroll
        for (int r = 0; r < TILE_ROWS; r++) lines[r] = a + (top + min(r, height - 1)) * a_pitch + k0;
        % endif
        // Only sums that take several passes need a place of their own.
        const int slot = end_k - first_k > pass ? top - first_row : 0;
        for (int p = 0; p * PANEL < width; p++) {
            % if ahead == "matrix"
            % for name in "ab"
            for (long line = tile_number * {{ name }}_share; line < min((tile_number + 1) * {{ name }}_share, {{ name }}_height); line++) {
                {{ cpu.fetch("next_%s + line * %s_pitch" % (name, name), name ~ "_width") }}
            }
            % endfor
            % elif not product.transpose_a
            for (int r = p; r < TILE_ROWS; r += (width + PANEL - 1) / PANEL) {
                {{ cpu.fetch("a + (top + TILE_ROWS + r) * a_pitch + k0", "depth") }}
            }
            % elif ahead
            for (long k = strip * PANELS + p; k < depth; k += STRIPS * ((width + PANEL - 1) / PANEL)) {
                const long next_top = top + (STRIPS - strip) * TILE_ROWS;
                {{ cpu.fetch("a + (next_top < end_row ? (k0 + k) * a_pitch + next_top : (k0 + pass + k) * a_pitch + first_row)", "STRIPS * TILE_ROWS + CACHE_LINE - 1") }}
            }
            % endif
            % if ahead == "pass"
            for (long k = k0 + pass + tile_number * b_share; k < min(k0 + pass + (tile_number + 1) * b_share, min(k0 + 2 * pass, end_k)); k++) {
                {{ cpu.fetch("b + k * b_pitch + first_column", "width") }}
            }
            % endif
            % if ahead
            tile_number++;
            % endif
            if (k0 + depth == end_k) {
                {{ cpu.fetch_results("top_row + (top + r) * row_step") }}
            }
            % if is_clang
            if (end_k - first_k > pass) {
                // The sums of earlier passes have left the second-level cache.
                #pragma unroll
                for (int r = 0; r < TILE_ROWS; r++) {
                    {{ cpu.fetch("(scalar *)sums[slot + r] + p * PANEL", "PANEL") }}
                }
            }
            % endif
            const vec *panel = panels[p];
            % call(high) cpu.with_tile()
            {{ cpu.accumulate("depth", "lines[k * 8 + r]" if product.transpose_a else "lines[r][k]", "panel[k * VECTORS + v]", high) }}
            if (k0 > first_k) {
                {{ cpu.each("tile[r][v] += sums[slot + r][p * VECTORS + v]", high) }}
            }
            {{ cpu.each("sums[slot + r][p * VECTORS + v] = tile[r][v]", high) }}
            % endcall
        }
        if (k0 + depth < end_k) continue;
        for (int r = 0; r < height; r++) {
            const long row = top_row + (top + r) * row_step;
            {{ cpu.store_row("sums[slot + r]") | trim }}
        }
    }
}
