"""A step: one call of a kernel, described without a device."""

from typing import NamedTuple

from pyllama.backends.gpu.driver import Pointer
from pyllama.backends.gpu.source import Option, Signature, Unit, signatures
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import GgmlType, ceil_div

Argument = Tensor | Pointer | float | None


class Step(NamedTuple):
    unit: Unit
    signature: Signature
    groups: int
    arguments: list[Argument]


class Call:
    """A kernel, named "file.kernel", with the options that its file is compiled for."""

    def __init__(self, name: str, quant: GgmlType | None = None, **options: Option) -> None:
        file, _, kernel = name.partition(".")
        self._unit = Unit(f"{file}.c", tuple(options.items()), quant)
        self._signature = signatures(self._unit.file)[kernel]

    def in_groups(self, number: int, /, **arguments: Argument) -> Step:
        names = [parameter.name for parameter in self._signature.parameters]
        if arguments.keys() != set(names):
            raise TypeError(f"{self._signature.name} takes {names}, not {list(arguments)}")
        return Step(self._unit, self._signature, number, [arguments[name] for name in names])

    def in_threads(self, number: int, /, **arguments: Argument) -> Step:
        return self.in_groups(ceil_div(number, self._signature.threads), **arguments)

    def for_each(self, count: int, /, **arguments: Argument) -> Step:
        """For a kernel that is told its `count` of threads."""
        return self.in_threads(count, count=count, **arguments)
