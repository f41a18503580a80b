{# For each target, the weighted mean of its weights' gradients. #}
% from "jobs.cl" import each_job with context
% set grad, output = saved[:2]
{{ each_job() }} {
    const {{ index }} target = job % targets, head = job / targets % heads, example = job / targets / heads;
    {{ grad.pointer }}grad = {{ grad.at("example", "target", "head") }};
    {{ output.pointer }}output = {{ output.at("example", "target", "head") }};
    float mean = 0;
    for (int k = 0; k < {{ grad.depth }}; k++) mean = fma({{ grad.floats("grad + k") }}, {{ output.floats("output + k") }}, mean);
    ((global float *)scratch)[job] = mean;
}
