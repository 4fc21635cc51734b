"""Puts a kernel file's source together for one dialect."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pyllama.backends.gpu.decoder import decoder_source
from pyllama.backends.gpu.panels import PANEL
from pyllama.ggml.attention_ops import CELL_TYPES, PAGE_CELLS
from pyllama.ggml.types import GgmlType

_FOLDER = Path(__file__).with_name("kernels")
_INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)
_KERNEL = re.compile(r"^KERNEL\((\d+)\) (\w+)\(([^)]*)\) \{", re.MULTILINE)
_CONSTANTS = {"PANEL": PANEL, "PAGE_CELLS": PAGE_CELLS} | {type.name: type.value for type in CELL_TYPES}
_STRUCT_CODES = {"int": "i", "i64": "q", "float": "f"}

Option = int | float | str


class Unit(NamedTuple):
    """A file of kernels, with all that it is compiled for."""

    file: str
    options: tuple[tuple[str, Option], ...] = ()  # macros
    quant: GgmlType | None = None  # the format that `decode_span` reads


class Parameter(NamedTuple):
    type: str
    name: str

    @property
    def is_pointer(self) -> bool:
        return self.type.endswith("*")

    @property
    def code(self) -> str:
        """For the struct module."""
        return "P" if self.is_pointer else _STRUCT_CODES[self.type]

    def __str__(self) -> str:
        is_only_read = self.is_pointer and self.type.startswith("const")  # no kernel writes to what it also reads so
        return f"{'GLOBAL ' * self.is_pointer}{self.type} {'RESTRICT ' * is_only_read}{self.name}"


class Signature(NamedTuple):
    name: str
    threads: int  # in a group
    parameters: tuple[Parameter, ...]


class Dialect(NamedTuple):
    header: str  # a file beside the kernels
    opening: Callable[[Signature], str]  # a kernel's declaration, up to its first statement


@cache
def _text(file: str) -> str:
    return _INCLUDE.sub(lambda found: _text(found[1]), (_FOLDER / file).read_text(encoding="utf-8"))


def _signature(found: re.Match[str]) -> Signature:
    pairs = re.findall(r"\s*([^,]+?)\s*(\w+)(?:,|$)", found[3])
    return Signature(found[2], int(found[1]), tuple(Parameter(*pair) for pair in pairs))


@cache
def signatures(file: str) -> dict[str, Signature]:
    return {found[2]: _signature(found) for found in _KERNEL.finditer(_text(file))}


def _spelt(value: Option) -> str:
    return value if isinstance(value, str) else f"{value!r}f" if isinstance(value, float) else str(int(value))


def source_of(unit: Unit, dialect: Dialect) -> str:
    macros = [f"#define {name} {_spelt(value)}" for name, value in (*_CONSTANTS.items(), *unit.options)]
    decoder = [decoder_source(unit.quant)] if unit.quant else []
    kernels = _KERNEL.sub(lambda found: dialect.opening(_signature(found)), _text(unit.file))
    return "\n".join([*macros, _text(dialect.header), _text("common.h"), *decoder, kernels])
