{# PTX takes an address in local memory as 32 bits. #}
% for name, order in (("load_matrices", ""), ("load_transposed_matrices", ".trans"))
// Each lane names one row, of 16 bytes, of four 8 x 8 matrices, and is given a word of each matrix.
uint4 {{ name }}(local const ushort *row)
{
    uint w0, w1, w2, w3;
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4{{ order }}.shared.b16 { %0, %1, %2, %3 }, [%4];"
        : "=r"(w0), "=r"(w1), "=r"(w2), "=r"(w3) : "r"((uint)(size_t)row) : "memory");
    return (uint4)(w0, w1, w2, w3);
}

% endfor
// Starts to copy 16 bytes, or to write as many zeros.
void start_copy(local ushort *into, global const ushort *from, bool exists)
{
    __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
        : : "r"((uint)(size_t)into), "l"((ulong)from), "r"(exists ? 16 : 0) : "memory");
}
