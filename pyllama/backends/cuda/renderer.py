"""Prints kernels as CUDA C. Inline PTX stands in for the headers, which NVRTC does not come with."""

from collections.abc import Iterator

from pyllama.backends.gpu.language import Features
from pyllama.backends.gpu.language.c_renderer import CRenderer
from pyllama.backends.gpu.language.routine import Routine, Scalar, Storage

_FUNCTION = "__device__ __forceinline__"
_TOTALS = '"+r"(d.x), "+r"(d.y), "+r"(d.z), "+r"(d.w)'
_AMPERE, _HOPPER = 80, 90
_REGISTERS = 1 << 16  # of a multiprocessor
_MAX_STATIC_BYTES = 48 << 10  # of shared memory; more must be asked for at the launch
_RESERVED_BYTES = 1 << 10  # of shared memory, which the driver takes for each group
# The most shared memory of a group, in KiB, by compute capability. Other cards since Ampere have 99.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


def features_of(architecture: int) -> Features:
    """For a compute capability, such as 86."""
    return Features(
        shared_bytes=_SHARED_KIB.get(architecture, 99) << 10,
        lanes=32,
        packed_dot=True,
        byte_permute=True,
        matrix_elements=("s8", "f16", "bf16") if architecture >= _AMPERE else ("s8", "f16"),
        prefetch=True,
        bulk_prefetch=architecture >= _HOPPER,
        async_copy=architecture >= _AMPERE,
        dependent_launch=architecture >= _HOPPER,
        max_buffers=1 << 8,
        max_binding=1 << 62,
    )


def dynamic_bytes(routine: Routine) -> int:
    """The shared memory that a launch must ask for."""
    return routine.shared_bytes if routine.shared_bytes > _MAX_STATIC_BYTES else 0


def _min_groups(routine: Routine) -> int:
    """The groups that a multiprocessor must have registers for. The compiler would use up all that this leaves.

    More than its shared memory holds would be of no use.
    """
    fitting = (routine.features.shared_bytes + _RESERVED_BYTES) // (routine.shared_bytes + _RESERVED_BYTES)
    return max(min(_REGISTERS // (routine.registers * routine.threads), fitting), 1)


def _load_matrices(name: str, suffix: str) -> str:
    return f"""{_FUNCTION} uint4 {name}(const void *line) {{
    uint4 d;
    const u32 address = __cvta_generic_to_shared(line);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
                 : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w) : "r"(address) : "memory");
    return d;
}}"""


def _whole_step(shape: str, types: str) -> str:
    return f"""    asm volatile("mma.sync.aligned.{shape}.row.col.{types} "
                 "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
                 : {_TOTALS} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));"""


def _half_step(shape: str, types: str, a0: str, a1: str, b: str) -> str:
    return f"""    asm volatile("mma.sync.aligned.{shape}.row.col.{types} "
                 "{{%0, %1, %2, %3}}, {{%4, %5}}, {{%6}}, {{%0, %1, %2, %3}};"
                 : {_TOTALS} : "r"({a0}), "r"({a1}), "r"({b}));"""


def _turing_bytes(a0: str, a1: str, b: str) -> str:
    return "\n".join(
        f"""    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {{%0, %1}}, {{%2}}, {{%3}}, {{%0, %1}};"
                 : "+r"(d.{first}), "+r"(d.{second}) : "r"({a}), "r"({b}));"""
        for first, second, a in (("x", "y", a0), ("z", "w", a1))
    )


def _multiply(name: str, operands: str, ampere: str, *turing: str) -> str:
    body = "\n".join(["#if __CUDA_ARCH__ >= 800", ampere, "#else", *turing, "#endif"]) if turing else ampere
    return f"{_FUNCTION} uint4 {name}(uint4 d, {operands}) {{\n{body}\n    return d;\n}}"


_WHOLE, _HALVES = "uint4 a, u32 b0, u32 b1", (("a.x", "a.y", "b0"), ("a.z", "a.w", "b1"))
_BYTES, _F16 = "s32.s8.s8.s32", "f32.f16.f16.f32"


class CudaRenderer(CRenderer):
    spaces = {"global": "", "shared": ""}
    templates = CRenderer.templates | {
        "bitcast": "as_{type}({0})",
        "pair": "make_uint2({0}, {1})",
        "quad": "make_uint4({0}, {1}, {2}, {3})",
        "packed_dot": "__dp4a((int){0}, (int){1}, {2})",
        "exp2": "fast_exp2({0})",
        "to_halves": "to_halves({0}, {1})",
        "byte_permute": "__byte_perm({0}, {1}, {2})",
        "shuffle_xor": "__shfl_xor_sync(0xFFFFFFFFu, {0}, {1})",
        "barrier": "__syncthreads();",
        "wait_for_copies": 'asm volatile("cp.async.wait_all;" ::: "memory");',
        "let_next_start": 'asm volatile("griddepcontrol.launch_dependents;");',
        "wait_for_previous": 'asm volatile("griddepcontrol.wait;" ::: "memory");',
        **{
            f"multiply_{kind}": f"multiply_{kind}({{0}}, {{1}}, {{2}}, {{3}})"
            for kind in ("s8", "half_s8", "f16", "bf16")
        },
    }
    helpers = {
        "bitcast": f"""{_FUNCTION} float as_float(u32 x) {{ return __uint_as_float(x); }}
{_FUNCTION} u32 as_u32(float x) {{ return __float_as_uint(x); }}
{_FUNCTION} u32 as_u32(int x) {{ return x; }}
{_FUNCTION} int as_int(u32 x) {{ return x; }}
{_FUNCTION} int as_int(float x) {{ return __float_as_uint(x); }}""",
        "from_half": f"""{_FUNCTION} float from_half(u32 bits) {{
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)bits));
    return x;
}}""",
        "to_half": f"""{_FUNCTION} u32 to_half(float x) {{
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}}""",
        "to_halves": f"""{_FUNCTION} u32 to_halves(float low, float high) {{
#if __CUDA_ARCH__ >= 800
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    u16 a, b;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(a) : "f"(low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(b) : "f"(high));
    return a | (u32)b << 16;
#endif
}}""",
        "exp2": f"""{_FUNCTION} float fast_exp2(float x) {{
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}}""",
        "copy_async": f"""{_FUNCTION} void copy_async(void *to, const void *from) {{
    const u32 address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address), "l"(from) : "memory");
}}""",
        "prefetch": f"""{_FUNCTION} void prefetch(const void *from) {{
    asm volatile("prefetch.global.L2 [%0];" :: "l"(from));
}}""",
        "bulk_prefetch": f"""{_FUNCTION} void bulk_prefetch(const void *from, int nbytes) {{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(nbytes));
}}""",
        "load_matrices": _load_matrices("load_matrices", ""),
        "load_transposed_matrices": _load_matrices("load_transposed_matrices", ".trans"),
        "multiply_s8": _multiply(
            "multiply_s8", _WHOLE, _whole_step("m16n8k32", _BYTES), *(_turing_bytes(*half) for half in _HALVES)
        ),
        "multiply_half_s8": _multiply(
            "multiply_half_s8",
            "u32 a0, u32 a1, u32 b",
            _half_step("m16n8k16", _BYTES, "a0", "a1", "b"),
            _turing_bytes("a0", "a1", "b"),
        ),
        "multiply_f16": _multiply(
            "multiply_f16",
            _WHOLE,
            _whole_step("m16n8k16", _F16),
            *(_half_step("m16n8k8", _F16, *one) for one in _HALVES),
        ),
        "multiply_bf16": _multiply("multiply_bf16", _WHOLE, _whole_step("m16n8k16", "f32.bf16.bf16.f32")),
    }

    def preamble(self) -> Iterator[str]:
        yield "typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef long long i64;"
        yield from self.tables("__device__ const")

    def opening(self) -> Iterator[str]:
        routine = self.routine
        yield f'extern "C" __global__ void __launch_bounds__({routine.threads}, {_min_groups(routine)}) {routine.name}('
        yield f"    {', '.join(map(self._parameter, routine.parameters))}) {{"
        yield "    const int thread_id = threadIdx.x, group_id = blockIdx.x;"
        if not dynamic_bytes(routine):
            yield from (f"    __shared__ __align__(16) u8 {one.name}[{one.nbytes}];" for one in routine.shared.values())
            return
        yield "    extern __shared__ __align__(16) u8 all_shared[];"
        start = 0
        for storage in routine.shared.values():
            yield f"    u8 *const {storage.name} = all_shared + {start};  // {storage.nbytes} bytes"
            start += storage.nbytes

    def _parameter(self, parameter: Storage | Scalar) -> str:
        if isinstance(parameter, Scalar):
            return f"{self.types[parameter.type]} {parameter.name}"
        # None is restricted, or the assembler would move its reads: activations above the wait, and weights below it.
        return f"{'const ' * parameter.is_constant}u8 *{parameter.name}"

    def prefetch(self, storage: Storage, offset: str | None, byte: str) -> str:
        return f"prefetch(&{self.element(storage, offset, byte, 1)});"

    def bulk_prefetch(self, storage: Storage, offset: str | None, nbytes: str) -> str:
        return f"bulk_prefetch(&{self.element(storage, offset, '0', 1)}, {nbytes});"

    def load_matrices(self, storage: Storage, offset: str | None, index: str, size: int) -> str:
        return f"load_matrices(&{self.element(storage, offset, index, size)})"

    def load_transposed_matrices(self, storage: Storage, offset: str | None, index: str, size: int) -> str:
        return f"load_transposed_matrices(&{self.element(storage, offset, index, size)})"

    def copy_async(
        self,
        to: Storage,
        to_offset: str | None,
        to_index: str,
        size: int,
        *source: *tuple[Storage, str | None, str, int],
    ) -> str:
        return f"copy_async(&{self.element(to, to_offset, to_index, size)}, &{self.element(*source)});"
