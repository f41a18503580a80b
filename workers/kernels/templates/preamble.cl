// Replicas must agree bit for bit, so no compiler may choose where to fuse a multiply and an add.
#pragma OPENCL FP_CONTRACT OFF
% if target.float64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
% endif
% if target.driver == "pocl" and target.vector_width == 16
// Without the second attribute, newer PoCL splits each 512-bit vector in two.
#define KERNEL(x, y, z) kernel __attribute__((reqd_work_group_size(x, y, z), min_vector_width(512)))
% elif target.driver == "intel" and target.schedule == "cpu"
// The hint says that the kernel is already vectorised, which spares the compiler trying.
#define KERNEL(x, y, z) kernel __attribute__((reqd_work_group_size(x, y, z), vec_type_hint(float8)))
% else
#define KERNEL(x, y, z) kernel __attribute__((reqd_work_group_size(x, y, z)))
% endif
% if target.driver in ("pocl", "intel")
#define INLINE static inline __attribute__((always_inline))
// Vectorising or unrolling a loop over a ragged end would only lengthen the build.
#define SHORT_LOOP _Pragma("clang loop vectorize(disable) unroll(disable)")
% else
#define INLINE
#define SHORT_LOOP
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
