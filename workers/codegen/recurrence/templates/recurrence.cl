% import "cpu_tile.cl" as cpu with context
// A {{ "work-item" if on_cpu else "work-group" }} takes its rows of the batch through every step, and reads no other's.
% if on_cpu
{{ cpu.declarations() }}
% else
typedef {{ scalar }} scalar;
% endif
const {{ index }} first_row = {{ "id0" if on_cpu else "get_group_id(0)" }} * rows_each, end_row = min(first_row + rows_each, batch);
global uchar *unused = scratch + {{ first_free }};
% macro take(name, buffer)
global {{ c_type(buffer.dtype) }} *{{ name }} = (global {{ c_type(buffer.dtype) }} *)unused;
unused += (batch * {{ buffer.width * buffer.dtype.size }}L + {{ alignment - 1 }}) / {{ alignment }} * {{ alignment }};
% endmacro
% for buffer in phases.states
{{ take(buffer.name, buffer) }}
{{ take("next%d" % loop.index0, buffer) }}
% endfor
% for buffer in phases.temporaries
{{ take(buffer.name, buffer) }}
% endfor
{{ before }}
for (long step = 0; step < trips; step++) {
    % for buffer, output, is_reversed in phases.stacks
    global {{ c_type(buffer.dtype) }} *{{ buffer.name }} = {{ output }} + {{ "(trips - 1 - step)" if is_reversed else "step" }} * batch * {{ buffer.width }};
    % endfor
    {{ each_step }}
    % for buffer in phases.states
    global {{ c_type(buffer.dtype) }} *spare{{ loop.index0 }} = {{ buffer.name }};
    {{ buffer.name }} = next{{ loop.index0 }};
    next{{ loop.index0 }} = spare{{ loop.index0 }};
    % endfor
}
{{ after }}
