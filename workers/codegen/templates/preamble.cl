// Replicas must agree bit for bit, so no compiler may choose where to fuse a multiply and an add.
#pragma OPENCL FP_CONTRACT OFF
% if not target.has_fma
// With no such instruction, a driver inlines about a hundred others for each.
#define NO_FMA
#undef fma
#define fma(a, b, c) ((a) * (b) + (c))
% endif
% if target.float64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
% endif
% set wide = ", min_vector_width(512)" if target.driver == "pocl" and target.vector_width == 16 else ""
% if wide
// Without the last attribute, newer PoCL splits each 512-bit vector in two.
% endif
% if target.driver == "intel" and target.schedule == "cpu"
// The hint says that the kernel is already vectorised, which spares the compiler trying.
#define KERNEL(x, y, z) kernel __attribute__((reqd_work_group_size(x, y, z), vec_type_hint(float8)))
% else
#define KERNEL(x, y, z) kernel __attribute__((reqd_work_group_size(x, y, z){{ wide }}))
% endif
% if target.driver == "pocl"
// PoCL compiles a kernel's own body three times, but a function that it calls only once.
#define WORK_ITEM static __attribute__((noinline{{ wide }}))
% else
#define WORK_ITEM INLINE
% endif
#define ALIGNED __attribute__((aligned(64)))
% if target.is_clang
#define INLINE static inline __attribute__((always_inline))
// Vectorising or unrolling a loop over a ragged end would only lengthen the build.
#define SHORT_LOOP _Pragma("clang loop vectorize(disable) unroll(disable)")
// These drivers ignore OpenCL's own prefetch, or make a call of it.
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address))
% else
#define INLINE
#define SHORT_LOOP
#define PREFETCH(address) prefetch(address, 1)
% endif
% if target.driver == "pocl"
// PoCL's library loads, stores and converts vectors in small pieces. Clang does each in one step.
#define VECTOR_OF(x, n) __typeof__((void)0, x) __attribute__((ext_vector_type(n)))
% for name, kind, n in builtins
#undef {{ name }}
% if kind == "vload"
#define {{ name }}(i, p) ({ typedef VECTOR_OF(*(p), {{ n }}) V_; V_ v_; __builtin_memcpy(&v_, (p) + {{ n }} * (i), sizeof v_); v_; })
% elif kind == "vstore"
#define {{ name }}(x, i, p) ({ typedef VECTOR_OF(*(p), {{ n }}) V_; V_ v_ = (x); __builtin_memcpy((p) + {{ n }} * (i), &v_, sizeof v_); })
% else
#define {{ name }}(x) __builtin_convertvector((x), {{ name | replace("convert_", "") }})
% endif
% endfor
% endif
