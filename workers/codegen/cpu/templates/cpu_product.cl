% import "cpu_tile.cl" as cpu with context
% import "matrices.cl" as matrices with context
% set strips_width = "STRIPS * TILE_ROWS + %s - 1" % left.cache_line
% set down, along = (1, "a_pitch") if product.transpose_a else ("a_pitch", "TERMS")
% set is_whole = "k < whole" if may_be_odd else ""
// A work-item owns a block of the result. It packs DEPTH steps of b into panels, which stay in the
// second-level cache, and multiplies them by one tile of a's rows after another.
{{ cpu.declarations() }}
global const {{ left.element }} *a = {{ a }};
global const {{ right.element }} *b = {{ b }};
enum { DEPTH = {{ depth }}, PANELS = {{ panels }}, TERMS = {{ left.packing.terms }} };
{{ matrices.sizes() }}
const long pass = {{ sized(pass, "pass") }}, steps = (inner + TERMS - 1) / TERMS;

const long first_column = id0 * block_columns;
const long first_row = id1 * block_rows, end_row = min(first_row + block_rows, rows);
% if is_split
const long matrix = id2 / splits, split = id2 % splits;
const long first_k = steps * split / splits, end_k = steps * (split + 1) / splits;
% else
const long matrix = id2, first_k = 0, end_k = steps;
% endif
const int width = min(block_columns, columns - first_column);
% if ahead == "matrix"
global const {{ left.element }} *next_a = a + {{ matrices.offset("(matrix + 1)", 0) }};
global const {{ right.element }} *next_b = b + {{ matrices.offset("(matrix + 1)", 1) }};
% endif
{{ matrices.select("matrix") }}

// A spare line keeps panels, and strips, from falling in the same sets of the cache.
vec panels[PANELS][(DEPTH + 1) * VECTORS] ALIGNED;
vec sums[{{ kept_rows }}][PANELS * VECTORS] ALIGNED;
enum { STRIPS = 8 };
% if product.transpose_a and packs_a
scalar strips[STRIPS][(DEPTH + 2) * 8] ALIGNED;
% elif packs_a
scalar strip[TILE_ROWS][(DEPTH / CACHE_LINE + 1) * CACHE_LINE] ALIGNED;
% endif
% if ahead
// While it multiplies, each tile asks for its share of the lines that will be packed or read next.
const long tiles = (end_row - first_row + TILE_ROWS - 1) / TILE_ROWS * ((width + PANEL - 1) / PANEL);
% endif
% if ahead == "matrix"
% for name in "ab"
% set height, width = matrices.shape(loop.index0).split()
const long {{ name }}_height = {{ height }}, {{ name }}_width = {{ width }}, {{ name }}_share = ({{ height }} + tiles - 1) / tiles;
% endfor
% endif

for (long k0 = first_k; k0 < end_k; k0 += pass) {
    const int depth = min(pass, end_k - k0);
    % if may_be_odd
    // The last step may lack its second term.
    const int whole = min((long)depth, inner / TERMS - k0);
    % endif
    % if product.transpose_b
    {{ cpu.pack_transposed("b_pitch", right, "whole" if may_be_odd else "depth") }}
    % else
    for (int k = 0; k < depth; k++) {
        global const {{ right.element }} *line = b + (k0 + k) * TERMS * b_pitch + first_column;
        {{ cpu.pack_line("b_pitch", right, is_whole) }}
    }
    % endif

    % if ahead == "matrix"
    long tile_number = 0;
    % elif ahead
    // After the last pass comes the block beside this one, which the same core is likely to get.
    const long next_k = k0 + depth < end_k ? k0 + pass : first_k, next_terms = min(pass, end_k - next_k) * TERMS;
    const long next_column = first_column + (k0 + depth < end_k ? 0 : block_columns);
    const long next_width = min(block_columns, columns - next_column);
    % if product.transpose_b
    global const {{ right.element }} *next_b = b + next_column * b_pitch + next_k * TERMS;
    const long b_height = next_width, b_width = next_terms;
    % else
    global const {{ right.element }} *next_b = b + next_k * TERMS * b_pitch + next_column;
    const long b_height = next_width > 0 ? next_terms : 0, b_width = next_width;
    % endif
    // Where there are more tiles than lines, the last tiles ask.
    const long b_share = (max(b_height, 0L) + tiles - 1) / tiles;
    long next_line = b_height - tiles * b_share;
    % endif
    for (long top = first_row; top < end_row; top += TILE_ROWS) {
        const int height = min((long)TILE_ROWS, end_row - top);
        % if product.transpose_a
        const int strip = (top - first_row) / TILE_ROWS % STRIPS;
        % endif
        % if product.transpose_a and packs_a
        if (strip == 0) {
            // Packing several tiles at once uses whole cache lines of a.
            const int count = min((long)STRIPS, (end_row - top + TILE_ROWS - 1) / TILE_ROWS);
            const int inside = clamp((rows - top - 8 + TILE_ROWS) / TILE_ROWS, 0L, (long)count);
            for (int k = 0; k < depth; k++) {
                global const {{ left.element }} *line = a + (k0 + k) * TERMS * a_pitch + top;
                % for term in range(left.packing.terms)
                {{ cpu.fetch("line + (AHEAD * TERMS + %d) * a_pitch" % term, strips_width, left) }}
                % endfor
                for (int s = 0; s < inside; s++) {
                    vstore8({{ left.across("line + s * TILE_ROWS", 8, "a_pitch", is_whole) }}, k, strips[s]);
                }
                for (int s = inside; s < count; s++) {
                    #pragma unroll
                    for (int r = 0; r < TILE_ROWS; r++) {
                        const long row = min((long)s * TILE_ROWS + r, rows - 1 - top);
                        strips[s][k * 8 + r] = {{ left.across("line + row", 1, "a_pitch", is_whole) }};
                    }
                }
            }
        }
        const scalar *lines = strips[strip];
        % set term = "lines[k * 8 + r]"
        % elif packs_a
        #pragma unroll 1
        for (int r = 0; r < TILE_ROWS; r++) {
            global const {{ left.element }} *line = a + (top + min(r, height - 1)) * a_pitch + k0 * TERMS;
            int k = 0;
            for (; k + LANES <= {{ "whole" if may_be_odd else "depth" }}; k += LANES) {
                vstore{{ tile.lanes }}({{ left.along("line + k * TERMS", tile.lanes) }}, 0, strip[r] + k);
            }
            SHORT_LOOP
            for (; k < depth; k++) strip[r][k] = {{ left.across("line + k * TERMS", 1, "1", is_whole) }};
        }
        % set term = "strip[r][k]"
        % else
        global const {{ left.element }} *lines[TILE_ROWS];
        #pragma unroll
        for (int r = 0; r < TILE_ROWS; r++) lines[r] = a + (top + min(r, height - 1)) * {{ down }} + k0 * {{ along }};
        % set term = left.along("lines[r] + k * " ~ along, 1)
        % endif
        // Only sums that take several passes need a place of their own.
        const int slot = end_k - first_k > pass ? top - first_row : 0;
        for (int p = 0; p * PANEL < width; p++) {
            % if ahead == "matrix"
            % for name in "ab"
            for (long line = tile_number * {{ name }}_share; line < min((tile_number + 1) * {{ name }}_share, {{ name }}_height); line++) {
                {{ cpu.fetch("next_%s + line * %s_pitch" % (name, name), name ~ "_width", (left, right)[loop.index0]) }}
            }
            % endfor
            % elif not product.transpose_a
            for (int r = p; r < TILE_ROWS; r += (width + PANEL - 1) / PANEL) {
                {{ cpu.fetch("a + (top + TILE_ROWS + r) * a_pitch + k0 * TERMS", "depth * TERMS", left) }}
            }
            % elif ahead
            for (long k = strip * ((width + PANEL - 1) / PANEL) + p; k < depth * TERMS; k += STRIPS * ((width + PANEL - 1) / PANEL)) {
                const long next_top = top + (STRIPS - strip) * TILE_ROWS;
                {{ cpu.fetch("a + (next_top < end_row ? (k0 * TERMS + k) * a_pitch + next_top : ((k0 + pass) * TERMS + k) * a_pitch + first_row)", strips_width, left) }}
            }
            % endif
            % if ahead == "matrix"
            tile_number++;
            % elif ahead
            for (long line = max(next_line, 0L); line < next_line + b_share; line++) {
                {{ cpu.fetch("next_b + line * b_pitch", "b_width", right) }}
            }
            next_line += b_share;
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
            {{ cpu.accumulate("depth", term, "panel[k * VECTORS + v]", high) }}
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
