"""What a device offers to kernels. The defaults are WebGPU's, which any device has."""

from typing import Literal, NamedTuple

Element = Literal["s8", "f16", "bf16", "f32"]  # of a matrix product's operands

MIN_THREADS = 64


class Features(NamedTuple):
    threads: int = 256  # the most in a group: 64, 128 or 256
    shared_bytes: int = 16 << 10  # of a group
    lanes: int = 1  # so many neighbouring threads can exchange values with no barrier: a warp, or a subgroup
    packed_dot: bool = False  # of four signed bytes
    byte_permute: bool = False
    half_stores: bool = False  # F16 numbers are written as such, where there are no 16-bit integers
    matrix_elements: tuple[Element, ...] = ()  # that matrix instructions take
    async_copy: bool = False  # from a buffer to shared memory
    prefetch: bool = False  # into a cache
    bulk_prefetch: bool = False  # of many bytes, by one thread
    dependent_launch: bool = False  # a kernel starts before the one before it has ended
    bundles: bool = True  # a launch may hold several kernels, which puts their barriers in branches
    checks_barriers: bool = False  # its compiler must see that every thread reaches each: see `teams.uniform`
    max_buffers: int = 8  # that a launch may bind; those in the arena count as one
    max_binding: int = 128 << 20  # the bytes of one operand that a launch can reach
