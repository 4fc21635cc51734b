"""Prints kernels as OpenCL C 1.2. It needs no extension, and no size of sub-group."""

from collections.abc import Iterator

from pyllama.backends.gpu.language.c_renderer import CRenderer
from pyllama.backends.gpu.language.routine import Scalar, Storage

_FUNCTION = "static inline __attribute__((always_inline))"
_PLAIN_DOT = """    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return total + products.x + products.y + products.z + products.w;"""


class OpenClRenderer(CRenderer):
    """A pointer into a buffer is the buffer and an offset, since sub-buffers may not overlap. The offsets come last."""

    spaces = {"global": "__global ", "shared": "__local "}
    templates = CRenderer.templates | {
        "bitcast": "as_{type}({0})",
        "pair": "(uint2)({0}, {1})",
        "quad": "(uint4)({0}, {1}, {2}, {3})",
        "plain_dot": "plain_dot({0}, {1}, {2})",
        "packed_dot": "packed_dot({0}, {1}, {2})",
        "barrier": "barrier(CLK_LOCAL_MEM_FENCE);",
    }
    helpers = {
        "from_half": f"""{_FUNCTION} float from_half(u32 bits) {{
    const u16 narrow = bits;
    return vload_half(0, (const half *)&narrow);
}}""",
        "to_half": f"""{_FUNCTION} u32 to_half(float x) {{
    u16 narrow;
    vstore_half_rte(x, 0, (half *)&narrow);
    return narrow;
}}""",
        "plain_dot": f"""{_FUNCTION} int plain_dot(u32 a, u32 b, int total) {{
{_PLAIN_DOT}
}}""",
        # Clang defines the macro only from OpenCL C 2.0, whatever the device has.
        "packed_dot": f"""{_FUNCTION} int packed_dot(u32 a, u32 b, int total) {{
#ifdef __opencl_c_integer_dot_product_input_4x8bit_packed
    return total + dot_4x8packed_ss_int(a, b);
#else
{_PLAIN_DOT}
#endif
}}""",
    }

    def preamble(self) -> Iterator[str]:
        yield "#pragma OPENCL FP_CONTRACT OFF"
        yield "typedef uchar u8; typedef ushort u16; typedef uint u32; typedef long i64;"
        yield "#define as_u32 as_uint"
        yield from self.tables("__constant")

    def opening(self) -> Iterator[str]:
        routine = self.routine
        buffers = [parameter.name for parameter in routine.parameters if isinstance(parameter, Storage)]
        parameters = [*map(self._parameter, routine.parameters), *(f"i64 {name}_offset" for name in buffers)]
        yield f"__kernel __attribute__((reqd_work_group_size({routine.threads}, 1, 1)))"
        yield f"void {routine.name}({', '.join(parameters)}) {{"
        yield "    const int thread_id = get_local_id(0), group_id = get_group_id(0);"
        yield from (f"    {name} += {name}_offset;" for name in buffers)
        for storage in routine.shared.values():
            yield f"    __local __attribute__((aligned(16))) u8 {storage.name}[{storage.nbytes}];"

    def _parameter(self, parameter: Storage | Scalar) -> str:
        if isinstance(parameter, Scalar):
            return f"{self.types[parameter.type]} {parameter.name}"
        # No kernel writes to what it also reads through another parameter.
        return f"__global u8 *{parameter.name}" if parameter.writes else f"__global const u8 *restrict {parameter.name}"
