"""Kernels, and their calls. A parameter's annotation says whether it is given at run time or compiled in."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias, get_args, get_type_hints

from pyllama.backends.gpu.language.features import Features
from pyllama.backends.gpu.language.flow import otherwise, when
from pyllama.backends.gpu.language.memory import Buffer
from pyllama.backends.gpu.language.routine import F32, I32, TRACER, Routine, Scalar, Storage, Tracer, Type
from pyllama.backends.gpu.language.values import Value, pure, statement
from pyllama.ggml.tensor import Input, Tensor
from pyllama.ggml.types import ceil_div

Int: TypeAlias = Annotated[Value, I32]
Float: TypeAlias = Annotated[Value, F32]
Early: TypeAlias = Annotated[Buffer, "early"]  # if no kernel writes it, it may be read before the last one has ended


@dataclass(frozen=True)
class Operands:
    """Parameters that kernels share, as the fields of a frozen dataclass. A call gives them as a dict."""


class Pointer(NamedTuple):
    allocation: Any  # the driver's own. The memory is freed when nothing refers to this.
    offset: int = 0
    nbytes: int = 0  # that a kernel may touch from there on; 0 means all the rest

    def plus(self, nbytes: int) -> "Pointer":
        return Pointer(self.allocation, self.offset + nbytes)


class Window(NamedTuple):
    """Some of a tensor's bytes, as they lie on the device."""

    tensor: Tensor
    offset: int
    nbytes: int


Argument = Tensor | Window | Pointer | float


class _Given(Enum):
    BUFFER = "buffer"
    CONSTANT = "constant buffer"


Options = tuple[tuple[str, Hashable], ...]  # a call's arguments, with the kind of each run-time one in its place


class UnitPart(NamedTuple):
    function: Callable[..., None]
    options: Options


class Unit(NamedTuple):
    """All that one compiled kernel follows from, but the device. Each of its parts has a range of the groups."""

    parts: tuple[UnitPart, ...]
    threads: int

    @property
    def name(self) -> str:
        return self.parts[0].function.__name__


class Step(NamedTuple):
    """One launch, described without a device."""

    unit: Unit
    groups: int
    arguments: list[Argument]
    effort: int = 1  # how many times the usual work each byte of its result takes


@cache
def _kinds(owner: Any) -> dict[str, Any]:
    """For each parameter: a scalar's type, Buffer, Early, a class of operands, or None if it is compiled in."""
    kinds: dict[str, Any] = {}
    for name, hint in get_type_hints(owner, include_extras=True).items():
        own = get_args(hint)[0] if type(None) in get_args(hint) else hint
        is_passed = own in (Buffer, Early) or (isinstance(own, type) and issubclass(own, Operands))
        kinds[name] = I32 if own == Int else F32 if own == Float else own if is_passed else None
    kinds.pop("return", None)
    return kinds


def _is_constant(given: Argument) -> bool:
    tensor = given.tensor if isinstance(given, Window) else given
    if not isinstance(tensor, Tensor):
        return False
    buffer = tensor.base.buffer
    return not buffer.writable if buffer else isinstance(tensor.base.op, Input)


def _options(owner: Any, given: Mapping[str, Any], arguments: list[Argument]) -> Options:
    kinds, options = _kinds(owner), []
    if given.keys() != kinds.keys():
        raise TypeError(f"{owner.__name__} takes {list(kinds)}, not {list(given)}")
    for name, kind in kinds.items():
        value = given[name]
        if kind is None or value is None:
            options.append((name, value))
        elif isinstance(kind, type) and kind is not Buffer:
            options.append((name, _options(kind, value, arguments)))
        else:
            arguments.append(value)
            own = _Given.CONSTANT if kind is Early and _is_constant(value) else _Given.BUFFER
            options.append((name, kind if isinstance(kind, Type) else own))
    return tuple(options)


class StagedKernel:
    """A function that says what one thread does. An optional operand that is None is compiled out."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def in_groups(self, groups: int, threads: int, /, **given: Any) -> Step:
        arguments: list[Argument] = []
        return Step(
            Unit((UnitPart(self.function, _options(self.function, given, arguments)),), threads), groups, arguments
        )

    def for_each(self, count: int, threads: int, /, **given: Any) -> Step:
        """For a kernel that is told the `count` of threads that have work."""
        return self.in_groups(ceil_div(count, threads), threads, count=count, **given)


kernel = StagedKernel


def bundled(steps: Sequence[Step]) -> Step:
    """Independent steps with groups of one size, as one launch. Each but the last is told where its groups stop."""
    arguments: list[Argument] = []
    groups = 0
    for step in steps:
        groups += step.groups
        arguments += step.arguments if step is steps[-1] else [groups, *step.arguments]
    return Step(
        Unit(tuple(part for step in steps for part in step.unit.parts), steps[0].unit.threads), groups, arguments
    )


def _scalar(routine: Routine, name: str, type: Type) -> Value:
    routine.parameters.append(scalar := Scalar(name, type))
    return pure("scalar", type, scalar)


def _parameters(routine: Routine, owner: Any, options: Options, prefix: str) -> Iterator[tuple[str, Any]]:
    for (name, option), kind in zip(options, _kinds(owner).values(), strict=True):
        if kind is None or option is None:
            yield name, option
        elif isinstance(option, Type):
            yield name, _scalar(routine, prefix + name, option)
        elif isinstance(option, tuple):
            yield name, kind(**dict(_parameters(routine, kind, option, f"{prefix}{name}_")))
        else:
            routine.parameters.append(storage := Storage(prefix + name, "global", 0, option is _Given.CONSTANT))
            yield name, Buffer(storage)


def trace(unit: Unit, features: Features) -> Routine:
    """Run a kernel's Python."""
    routine = Routine(unit.name, unit.threads, features)
    token = TRACER.set(tracer := Tracer(routine))
    try:
        if features.dependent_launch:
            statement("let_next_start")
        number, start = pure("group", I32), None
        with ExitStack() as later_parts:
            for at, (function, options) in enumerate(unit.parts):
                prefix = f"{'abcdefgh'[at]}_" if unit.parts[1:] else ""
                stop = _scalar(routine, f"{prefix}stop", I32) if unit.parts[at + 1 :] else None
                with when(stop is None or number < stop), tracer.waiting():
                    tracer.group = number if start is None else number - start
                    function(**dict(_parameters(routine, function, options, prefix)))
                if (start := stop) is not None:
                    later_parts.enter_context(otherwise())
    finally:
        TRACER.reset(token)
    if routine.shared_bytes > features.shared_bytes or routine.threads > features.threads:
        raise TypeError(f"{unit} takes {routine.shared_bytes} bytes of shared memory, and does not fit {features}")
    return routine
