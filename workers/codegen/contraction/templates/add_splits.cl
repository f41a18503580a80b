// Adds up the partial sums of split-K, always in the same order.
typedef {{ scalar }}{{ lanes if lanes > 1 }} vec;
const long columns = {{ sized(columns, "columns") }}, at = get_global_id(0) * {{ lanes }};
if (at >= size) return;

vec sum = 0;
for (long split = 0; split < splits; split++) sum += ((global const vec *)scratch)[(split * size + at) / {{ lanes }}];
const long row = at / columns, column = at % columns;
{{ store("sum", lanes) }}
