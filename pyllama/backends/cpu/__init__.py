"""The CPU backend. Only `simd` and `kernels` import numba, and only a cold kernel cache imports them."""

from pyllama.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
