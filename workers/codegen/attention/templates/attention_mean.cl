{# For one target, the weighted mean of its weights' gradients. `where` is its example, itself and its head. #}
% set grad, output = saved[:2]
% set run = 4 if grad.depth % 4 == 0 else 1
{{ grad.pointer }}grad = {{ grad.at(*where) }};
{{ output.pointer }}output = {{ output.at(*where) }};
float{{ run if run > 1 }} terms = 0;
for (int k = 0; k < {{ grad.depth }}; k += {{ run }}) terms = fma({{ grad.floats("grad + k", run) }}, {{ output.floats("output + k", run) }}, terms);
((global float *)scratch)[{{ place }}] = {{ "(terms.x + terms.y) + (terms.z + terms.w)" if run > 1 else "terms" }};
