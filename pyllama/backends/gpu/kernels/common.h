// What every kernel is written with. A dialect's header comes before this one, and gives:
//
//   GLOBAL, LOCAL            what a pointer points to: the device's memory, or a group's
//   SHARED, TABLE, FUNCTION  to declare a group's array, a constant array and an inlined function
//   THREAD, GROUP, ITEM      a thread's number in its group, the group's number, and the thread's among all
//   sync_threads()           a barrier for the group and its SHARED arrays
//   as_float, as_uint        the same bits
//   from_half, to_half       between float and the bits of an F16, rounding to nearest
//   dot_bytes(a, b, sum)     sum plus the dot product of two words of signed bytes
//   translate(indices, ...)  each byte, which is under 16, replaced by that byte of four words
//   WARP                     if threads have warps, with `warp_partner` and `warp_dots`
//
// `KERNEL(threads) name(parameters) {` is rewritten by source.py. Its pointers are GLOBAL, and may be null.

#define PRAGMA(words) _Pragma(#words)
#define UNROLL _Pragma("unroll")
#define UNROLL_BY(count) PRAGMA(unroll count)
#define RESTRICT __restrict__
#define UNLIMITED as_float(0x7F800000u)

FUNCTION int ceil_div(int count, int size) { return (count + size - 1) / size; }

FUNCTION float folded(float a, float b, bool by_max) { return by_max ? fmax(a, b) : a + b; }

// A team is `size` neighbouring threads, a power of two. The whole group must call; `scratch` has a float a thread.
FUNCTION float team_fold(float x, int size, bool by_max, LOCAL float *scratch) {
#ifdef WARP
    const int near = min(size, WARP);
    for (int apart = near / 2; apart > 0; apart /= 2) x = folded(x, warp_partner(x, apart), by_max);
    if (size == near) return x;
    scratch[THREAD] = x;
#else
    const int near = min(size, 16);
    scratch[THREAD] = x;
    sync_threads();
    if ((THREAD & (near - 1)) == 0) {
        for (int i = 1; i < near; i++) x = folded(x, scratch[THREAD + i], by_max);
        scratch[THREAD] = x;
    }
#endif
    sync_threads();
    const int leader = THREAD & -size;
    x = scratch[leader];
    for (int i = near; i < size; i += near) x = folded(x, scratch[leader + i], by_max);
    sync_threads();
    return x;
}

FUNCTION float team_sum(float x, int size, LOCAL float *scratch) { return team_fold(x, size, false, scratch); }
FUNCTION float team_max(float x, int size, LOCAL float *scratch) { return team_fold(x, size, true, scratch); }
