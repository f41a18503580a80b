% extends "gpu.cl"
% import "matrices.cl" as matrices with context
% block prologue
{{ matrices.sizes() }}
const {{ index }} group = 0;
{{ matrices.select("layer") }}
% endblock

% block find_a
const {{ index }} at = {{ "k * a_pitch + m" if product.transpose_a else "m * a_pitch + k" }};
% endblock

% block find_b
const {{ index }} at = {{ "n * b_pitch + k" if product.transpose_b else "k * b_pitch + n" }};
% endblock

% block find_row
const {{ index }} row = top_row + m * row_step;
% endblock
