% macro each_job()
const {{ index }} first_job = {{ "id0" if on_cpu else "get_global_id(0)" }} * jobs_each, end_job = min(first_job + jobs_each, jobs);
for ({{ index }} job = first_job; job < end_job; job++)
{%- endmacro %}
