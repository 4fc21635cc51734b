// Instructions, after the PTX ISA. They are compiled once, with the optimization that kernels go without.
//
// Where a warp's lanes exchange values, each leaves its operands, lets the others do so, and takes its result. One warp
// runs at a time, so all share the places where lanes meet. There are two of each, since a lane may reach the next
// before others have left the last.
#include <cstring>

#include "threads.h"

namespace {

signed char byte_of(unsigned word, int index) { return word >> 8 * index; }

float number(Element element, unsigned short bits) {
    return element == F16 ? (float)__builtin_bit_cast(_Float16, bits) : __builtin_bit_cast(float, (unsigned)bits << 16);
}

}  // namespace

int emulated_dp4a(int a, int b, int c) {
    for (int i = 0; i < 4; i++) c += byte_of(a, i) * byte_of(b, i);
    return c;
}

unsigned emulated_byte_perm(unsigned x, unsigned y, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++) {
        const unsigned index = selector >> 4 * i & 15;
        if (index > 7) emulated_fault("a selector that asks for a byte's sign");
        result |= (unsigned char)byte_of(index < 4 ? x : y, index & 3) << 8 * i;
    }
    return result;
}

float emulated_shuffle_xor(int line, float x, int distance) {
    static float places[2][32];
    float *offered = places[round_parity];
    offered[threadIdx.x % 32] = x;
    emulated_wait(FOR_WARP, line);
    return offered[threadIdx.x % 32 ^ distance];
}

// Lanes 8i to 8i + 7 give the rows of matrix i. Four neighbouring lanes get one row of each, or one column.
void emulated_load_matrices(int line, bool transposed, unsigned *const *d, unsigned address) {
    static unsigned short places[2][4][8][8];
    auto &matrices = places[round_parity];
    const int lane = threadIdx.x % 32, row = lane / 4, column = lane % 4 * 2;
    if (address % 16) emulated_fault("a misaligned ldmatrix");
    std::memcpy(matrices[lane / 8][lane % 8], emulated_shared + address, 16);
    emulated_wait(FOR_WARP, line);
    for (int i = 0; i < 4; i++) {
        const auto &matrix = matrices[i];
        *d[i] = transposed ? matrix[column][row] | matrix[column + 1][row] << 16 : matrix[row][column] | matrix[row][column + 1] << 16;
    }
}

// "Matrix Fragments": with m = 16, A's registers are in rows `group` and `group` + 8 in turn, and its last two are in
// the second half of k, as B's second is. Smaller shapes have the first registers of the largest.
void emulated_mma(int line, Element element, int m, int k, unsigned *const *d, const unsigned *a, const unsigned *b, const unsigned *c) {
    union Line { signed char bytes[32]; float floats[16]; };
    static struct { Line rows[16], columns[8]; } places[2];
    auto &[rows, columns] = places[round_parity];
    const int group = threadIdx.x % 32 / 4, in_group = threadIdx.x % 4, halves = k / (element == S8 ? 16 : 8);
    const auto put = [&](Line &to, int half, unsigned word) {
        if (element == S8) std::memcpy(to.bytes + 16 * half + 4 * in_group, &word, 4);
        else for (int i = 0; i < 2; i++) to.floats[8 * half + 2 * in_group + i] = number(element, word >> 16 * i);
    };
    for (int half = 0; half < 2; half++) {
        for (int i = 0; i < m / 8; i++) put(rows[group + 8 * i], half, half < halves ? a[2 * half + i] : 0);
        put(columns[group], half, half < halves ? b[half] : 0);
    }
    emulated_wait(FOR_WARP, line);
    for (int i = 0; i < m / 4; i++) {
        const Line &row = rows[group + i / 2 * 8], &column = columns[2 * in_group + i % 2];
        if (element == S8) {
            int sum = 0;
            for (int j = 0; j < 32; j++) sum += row.bytes[j] * column.bytes[j];
            *d[i] = c[i] + sum;
        } else {  // The ISA leaves order and rounding open, so these are not those of a chain of fma.
            double sums[4] = {__builtin_bit_cast(float, c[i])};
            for (int j = 0; j < 16; j++) sums[j % 4] += (double)row.floats[j] * column.floats[j];
            *d[i] = __builtin_bit_cast(unsigned, (float)(sums[0] + sums[1] + (sums[2] + sums[3])));
        }
    }
}
