{# For one to three columns. Lanes are channels, a tile's VECTORS are columns, and sums end across the lanes. #}
% extends "cpu_strip_convolution.cl"
% block panels
1
{%- endblock %}

% block multiply
% import "cpu_tile.cl" as cpu with context
% set lanes, left = tile.lanes, patches.channels % tile.lanes
% set axis_x, axis_y = patches.x, patches.y
#pragma unroll 1
for (int i = 0; i < down.taps; i++) {
    #pragma unroll 1
    for (int j = 0; j < across.taps; j++) {
        const long tap = (down.tap + i * {{ axis_y.tap_step }}) * taps_x + across.tap + j * {{ axis_x.tap_step }};
        global const vec *filters = panel + tap * ((channels + LANES - 1) / LANES) * VECTORS;
        {{ "global " if strip.in_place }}const scalar *values = corner + i * {{ axis_y.source_step }} * LINE + j * {{ axis_x.source_step }} * channels;
        #pragma unroll 1
        for (long k = 0; k < channels / LANES; k++) {
            {{ cpu.each("tile[r][v] = fma(vload%d(k, values + r * %d * channels), filters[k * VECTORS + v], tile[r][v])" % (lanes, axis_x.stride)) }}
        }
        % if left
        const mask fresh = (mask)({{ range(lanes) | join(", ") }}) >= {{ lanes - left }};
        {{ cpu.each("tile[r][v] = fma(fresh ? vload%d(0, values + (r * %d + 1) * channels - LANES) : (vec)0, filters[channels / LANES * VECTORS + v], tile[r][v])" % (lanes, axis_x.stride)) }}
        % endif
    }
}
% endblock

% block finish
#pragma unroll 1
for (int r = 0; r < TILE_ROWS; r++) {
    #pragma unroll
    for (long column = 0; column < VECTORS; column++) {
        const long row = first_row + r * {{ patches.x.spacing }};
        const vec sum{{ tile.lanes }} = sums[column][r];
        % for lanes in (8, 4, 2, 1) if lanes < tile.lanes
        const {{ scalar }}{{ lanes if lanes > 1 }} sum{{ lanes }} = sum{{ 2 * lanes }}.lo + sum{{ 2 * lanes }}.hi;
        % endfor
        {{ store("sum1", 1) }}
    }
}
% endblock
