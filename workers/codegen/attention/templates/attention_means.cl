% from "jobs.cl" import each_job with context
% set where, place = ("example", "target", "head"), "job"
{{ each_job() }} {
    const {{ index }} target = job % targets, head = job / targets % heads, example = job / targets / heads;
% include "attention_mean.cl"
}
