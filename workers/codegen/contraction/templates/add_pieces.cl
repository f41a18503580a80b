// Adds up the pieces of a split sum, always in the same order.
typedef {{ scalar }}{{ lanes if lanes > 1 }} vec;
const long columns = {{ sized(columns, "columns") }}, at = get_global_id(0) * {{ lanes }};
if (at >= size) return;

vec sum = 0;
for (long piece = 0; piece < pieces; piece++) sum += ((global const vec *)scratch)[(piece * size + at) / {{ lanes }}];
const long row = at / columns, column = at % columns;
{{ store("sum", lanes) }}
