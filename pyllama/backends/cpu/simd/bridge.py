"""Joins numba's scalar code to staged routines.

numba sees a routine only as a call of an undefined symbol, which `build` defines later. So numba
compiles each kernel once, whatever the formats and instruction sets that it is then built for.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar, cast

import llvmlite.binding as llvm
import numba

from pyllama.backends.cpu.simd.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])
Float = Annotated[Value, float]  # a routine's float64 parameter; every other is an int64

ROUTINES: dict[str, Callable[..., Any]] = {}


def staged(routine: Callable[..., Value | int | None]) -> Callable[..., int]:
    """Make `routine(spec, *values)` callable from a kernel as `routine(*numbers)`."""
    symbol = f"staged.{routine.__module__.rpartition('.')[2]}.{routine.__name__}"
    ROUTINES[symbol] = routine
    llvm.add_symbol(symbol, 1)  # numba links its own copy of each kernel, which is never run
    arguments = [numba.float64 if is_float else numba.int64 for is_float in float_parameters(routine)]
    return cast(Callable[..., int], numba.types.ExternalFunction(symbol, numba.int64(*arguments)))


def float_parameters(routine: Callable[..., Any]) -> list[bool]:
    return [parameter.annotation == Float for parameter in inspect.signature(routine).parameters.values()][1:]


def scalar(helper: Function) -> Function:
    """A numba function that kernels call."""
    return cast(Function, numba.njit(helper, error_model="numpy", no_cpython_wrapper=True, _nrt=False))


@dataclass
class KernelSource:
    """A function of (task, scratch, *arguments). It must not allocate or raise."""

    function: Callable[..., None]

    @cached_property
    def parameters(self) -> dict[str, str]:
        parameters = list(inspect.signature(self.function).parameters.values())[2:]
        return {parameter.name: parameter.annotation.__name__ for parameter in parameters}

    @cached_property
    def compiled(self) -> Any:
        arguments = [numba.int64 if kind == "int" else numba.float64 for kind in self.parameters.values()]
        return numba.cfunc(numba.void(numba.int64, numba.int64, *arguments), error_model="numpy")(self.function)


def kernel(function: Callable[..., None]) -> KernelSource:
    return KernelSource(function)
