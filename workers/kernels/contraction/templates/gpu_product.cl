% extends "gpu.cl"
% block prologue
const {{ index }} {{ "rows = %d" % product.rows if product.transpose_a else "inner = %d" % product.inner }}, columns = {{ columns }};
const {{ index }} group = 0, group_columns = columns;
a += layer * rows * inner;
b += layer * inner * columns;
% endblock

% block find_a
const {{ index }} at = {{ "k * rows + m" if product.transpose_a else "m * inner + k" }};
% endblock

% block find_b
const {{ index }} at = {{ "n * inner + k" if product.transpose_b else "k * columns + n" }};
% endblock

% block find_row
const {{ index }} row = layer * rows + m;
% endblock
