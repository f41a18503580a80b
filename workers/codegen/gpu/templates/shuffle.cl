% if vendor == "nvidia"
float shuffle_xor(float x, int mask)
{
    float other;
    __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(x), "r"(mask));
    return other;
}
#define SHUFFLE(x, mask) shuffle_xor(x, mask)
% elif vendor == "amd"
// The pattern holds the masks of an and, an or and an exclusive or, in five bits each.
#define SHUFFLE(x, mask) as_float(__builtin_amdgcn_ds_swizzle(as_int(x), 31 | (mask) << 10))
% elif vendor == "intel"
#define SHUFFLE(x, mask) intel_sub_group_shuffle_xor(x, mask)
% else
// Does in plain C what a shuffle does.
float shuffle_xor(float x, int mask, local float *exchange)
{
    exchange[get_local_id(0)] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    const float other = exchange[get_local_id(0) ^ mask];
    barrier(CLK_LOCAL_MEM_FENCE);
    return other;
}
#define SHUFFLE(x, mask) shuffle_xor(x, mask, exchange)
% endif
