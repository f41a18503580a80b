"""The judging, on made-up compilers' output. `make gpu-compile` runs the real ones, in CI too."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.gpu_compile import bounds, kernels, listings, steps
from benchmarks.gpu_compile.__main__ import main
from benchmarks.gpu_compile.compilers import GPUS, BuildError, Gpu
from benchmarks.gpu_compile.listings import Usage
from benchmarks.kernels import product

# In each, the inner loop has three multiply-adds in five instructions, and a shorter loop has one.
SASS = """
        /*0000*/                   FFMA R1, R2, R3, R1 ;
.L_x_0:
        /*0010*/                   FFMA R1, R2, R3, R1 ;
        /*0020*/               @P0 BRA `(.L_x_0) ;
.L_x_1:
        /*0030*/              @!P0 BRA `(.L_x_3) ;
        /*0040*/                   HFMA2.MMA R19, -RZ, RZ, 0, 0 ;
.L_x_2:
        /*0050*/                   LDS.128 R4, [R8] ;
        /*0060*/                   FFMA R1, R4, R3, R1 ;
        /*0070*/                   FFMA R2, R5, R3.reuse, R2 ;
        /*0080*/                   FFMA R9, R6, R3, R9 ;
        /*0090*/               @P1 BRA `(.L_x_2) ;
.L_x_3:
        /*00a0*/                   FFMA R1, R2, R3, R1 ;
        /*00b0*/               @P0 BRA `(.L_x_1) ;
"""
PTXAS = """
    256 bytes stack frame, 8 bytes spill stores, 16 bytes spill loads
ptxas info    : Used 129 registers, 256 bytes cumulative stack size, 4096 bytes smem
"""
AMDGCN = """
.LBB0_1:                                ; =>This Inner Loop Header: Depth=1
	v_fmac_f32_e32 v1, v2, v3
	s_cbranch_scc1 .LBB0_1
.LBB0_2:
	ds_read_b128 v[4:7], v8
; %bb.3:                                ; v_fma_f32 is only named here
	.p2align 6
	v_pk_fma_f32 v[0:1], v[4:5], v[2:3], v[0:1]
	v_fma_f32 v1, v2, v3, v1
	v_fmac_f32_e32 v1, v2, v3
	s_branch .LBB0_2
    .group_segment_fixed_size: 4096
    .private_segment_fixed_size: 256
    .sgpr_count:     30
    .vgpr_count:     129
    .vgpr_spill_count: 2
"""
XE = """
//.thread_config numGRF=128, numAcc=4, numSWSB=16
//.spill size 128
_0_001:
(W)     mad (1|M0)      r2.7<1>:f   r2.5<0;0>:f   r3.0<0;0>:f   r2.5<0>:f    // $38
(W)     jmpi                        _0_001
_0_002:
        mad (16|M0)     r9.0<1>:d   r2.0<0;0>:d   r3.0<0;0>:w   0x60:w       // r1:f
        mad (16|M0)     r4.0<1>:f   r4.0<1;0>:f   r3.0<1;0>:f   r2.0<1>:f
        mad (16|M0)     r5.0<1>:f   r5.0<1;0>:f   r3.0<1;0>:f   r2.0<1>:f
        mad (16|M0)     acc0.0<1>:f r6.0<1;0>:f   r3.0<1;0>:f   r2.0<1>:f
(~f1.0) goto (16|M0)                _0_003        _0_002
_0_003:
"""
PATCHES = """
	LargestCompiledSIMDSize = 16
	PerThreadPrivateMemorySize= 256
	TotalInlineLocalMemorySize = 4096
"""
H100 = GPUS["sm_90"]
GOOD = Usage(registers=128, stack=0, spills=0, local_memory=16896, multiply_adds=0.89)


def test_each_vendors_output_is_read():
    usage = Usage(129, 256, 8, 4096, 3 / 5)
    assert listings.nvidia(PTXAS, SASS) == listings.amd(AMDGCN) == usage
    assert listings.intel(PATCHES, XE) == replace(usage, registers=64)
    assert listings.multiply_add_share(SASS.replace("BRA", "NOP"), listings.SASS) == 0


def test_output_in_another_form_is_not_taken_for_zeros():
    with pytest.raises(ValueError, match="registers"):
        listings.nvidia(PTXAS.replace("registers", "regs"), SASS)


def test_matrix_instructions_are_counted_by_name():
    sass = SASS.replace("FFMA R1, R2", "HMMA.16816.F32.BF16 R1, R2") + "// HMMA.884"
    assert listings.nvidia(PTXAS, sass).matrix_instructions == {"HMMA.16816.F32.BF16": 3}


def faults(**changes):
    (function,) = kernels.functions(Counter([kernels.PROBLEMS[0].kernel]), H100.target)
    return list(bounds.faults(H100, replace(function, group=(256,)), replace(GOOD, **changes)))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"registers": 129}, "holds 1 of its work-groups"),
        ({"stack": 4}, "4 bytes of stack, past 0"),
        ({"spills": 4}, "4 bytes spilled, past 0"),
        ({"local_memory": 49153}, "49153 bytes of local memory, past 49152"),
        ({"multiply_adds": 0.84}, "84.0% of its main loop"),
    ],
)
def test_each_way_to_get_worse_is_a_fault(change, said):
    (fault,) = faults(**change)
    assert said in fault and not faults()


def test_the_share_on_matrix_instructions_is_of_the_arithmetic():
    plan = Counter({product(64, 64, 64).kernel: 3, product(64, 128, 64).kernel: 1})
    first, second = arithmetic = kernels.functions(plan, H100.target)
    usages = {first.name: replace(GOOD, matrix_instructions={"HMMA": 1}), second.name: GOOD}
    assert bounds.matrix_share(arithmetic, usages) == 3 / 5


def test_the_command_fails_on_a_function_that_is_worse_or_does_not_build(
    tmp_path, monkeypatch, capsys
):
    problems = [product(4096, 4096, columns) for columns in (4096, 8192, 2048)]
    monkeypatch.setattr(kernels, "planned", lambda _: Counter(x.kernel for x in problems))
    monkeypatch.setattr(kernels, "PROBLEMS", problems)
    arguments = f"--gpus sm_90 --subjects problems --tools {tmp_path} --output {tmp_path}".split()
    monkeypatch.setattr(Gpu, "compile", lambda *_: GOOD)
    assert main(arguments) == 0 and not list(tmp_path.glob("*.cl"))
    monkeypatch.setattr(steps, "counts", lambda: [steps.Count("enqueues", 401, 400)])
    assert main([*arguments, "--counts"]) == 1

    def compile(gpu, function, tools):
        if function.use == problems[0].label:
            raise BuildError("no such instruction")
        return replace(GOOD, spills=4 * (function.use == problems[1].label))

    monkeypatch.setattr(Gpu, "compile", compile)
    assert main(arguments) == 1 and len(list(tmp_path.glob("*.cl"))) == 2
    assert "2 failed" in capsys.readouterr().out
    found = {x["use"]: x["faults"] for x in json.loads((tmp_path / "sm_90.json").read_text())}
    assert [found[x.label] for x in problems] == [
        ["it does not build: no such instruction"],
        ["4 bytes spilled, past 0"],
        [],
    ]
