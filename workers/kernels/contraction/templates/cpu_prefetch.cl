#define ALIGNED __attribute__((aligned(64)))
% if builtin
// These drivers ignore OpenCL's own prefetch, or make a call of it.
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address))
% else
#define PREFETCH(address) prefetch(address, 1)
% endif
