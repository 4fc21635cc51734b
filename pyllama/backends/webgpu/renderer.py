"""Prints kernels as WGSL.

Binding 0 has the arguments: the first group's number, the scalars, and each buffer's offset in its binding. The
storage bindings follow, and then one for all tables. Names from Python get a suffix, which no reserved word has.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from pyllama.backends.gpu.language.renderer import Renderer
from pyllama.backends.gpu.language.routine import (
    BOOL,
    F32,
    I32,
    OFFSET,
    PAIR,
    QUAD,
    U32,
    Routine,
    Scalar,
    Storage,
    Type,
)
from pyllama.ggml.types import ceil_div, round_up

_VECTORS = {4: "u32", 8: "vec2<u32>", 16: "vec4<u32>"}
_ATOMIC, _HALF = "atomic<u32>", "f16"

# How pack2x16float rounds is not specified.
_TO_HALF = """fn to_half(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let magnitude = bits & 0x7fffffffu;
    let is_normal = magnitude >= 0x38800000u;
    let shift = select(min(126u - (magnitude >> 23u), 25u), 13u, is_normal);
    let wide = select((magnitude & 0x7fffffu) | 0x800000u, magnitude - 0x38000000u, is_normal);
    let nearest = (wide + (1u << (shift - 1u)) - 1u + ((wide >> shift) & 1u)) >> shift;
    return ((bits >> 16u) & 0x8000u) | select(min(nearest, 0x7c00u), 0x7e00u, magnitude > 0x7f800000u);
}"""
_PLAIN_DOT = """fn plain_dot(a: u32, b: u32, total: i32) -> i32 {
    let up = vec4(24u, 16u, 8u, 0u);
    let down = vec4(24u);
    return total + dot(bitcast<vec4<i32>>(vec4(a) << up) >> down, bitcast<vec4<i32>>(vec4(b) << up) >> down);
}"""

# For each storage binding: whether it is writable, and which of the routine's `operands` lie in it.
Pattern = tuple[tuple[bool, tuple[int, ...]], ...]


def operands(routine: Routine) -> list[Storage]:
    """The buffers that it touches."""
    return [one for one in routine.parameters if isinstance(one, Storage) and (one.reads or one.writes)]


def scalars(routine: Routine) -> list[Scalar]:
    return [one for one in routine.parameters if isinstance(one, Scalar)]


def table_offsets(routine: Routine) -> list[int]:
    """In bytes: where each table starts in their binding, and then where the last ends."""
    return list(accumulate((round_up(table.nbytes, 16) for table in routine.tables), initial=0))


class _Array(NamedTuple):
    name: str
    element: str
    size: int  # of an element


def _array_for(name: str, members: Sequence[Storage]) -> _Array:
    """The widest elements that no store is narrower than, since writing part of a vector may write all of it."""
    writes = {size for member in members for size in member.writes}
    if all(member.writes_halves for member in members):
        return _Array(name, _HALF, 2)
    if min(writes, default=4) < 4:
        return _Array(name, _ATOMIC, 4)
    size = min(writes) if writes else max([4, *(size for member in members for size in member.reads)])
    return _Array(name, _VECTORS[size], size)


def _shifted(value: str, size: int, to: int) -> str:
    """An index of `size` bytes, as one of `to` bytes."""
    shift = size.bit_length() - to.bit_length()
    return f"({value} {'<<' if shift > 0 else '>>'} {abs(shift)}u)" if shift else value


def _loaded(array: _Array, size: int) -> str:
    """Element `at`, where the array's own have another size or are atomic."""
    first = _shifted("at", size, 4)
    words = []
    for word in (f"({first} + {number})" if number else first for number in range(ceil_div(size, 4))):
        element = f"{array.name}[{_shifted(word, 4, array.size)}]"
        part = f"[{word} & {array.size // 4 - 1}]" if array.size > 4 else ""
        words.append(f"atomicLoad(&{element})" if array.element == _ATOMIC else element + part)
    if size < 4:
        return f"({words[0]} >> {_place_in_word(size)}) & {256**size - 1:#x}u"
    return words[0] if size == 4 else f"{_VECTORS[size]}({', '.join(words)})"


def _place_in_word(size: int) -> str:
    return f"(u32(at & {4 // size - 1}) * {8 * size}u)"


def _stored(array: _Array, size: int) -> Iterator[str]:
    """The statements that put `value` in element `at`."""
    first = _shifted("at", size, 4)
    if size < 4:  # other threads may be writing the rest of the word
        mask, place = f"{256**size - 1:#x}u", _place_in_word(size)
        yield f"atomicAnd(&{array.name}[{first}], ~({mask} << {place}));"
        yield f"atomicOr(&{array.name}[{first}], (value & {mask}) << {place});"
    for number in range(size // 4):
        element, word = f"{array.name}[{first} + {number}]", "value" if size == 4 else f"value[{number}]"
        yield f"atomicStore(&{element}, {word});" if array.element == _ATOMIC else f"{element} = {word};"


class WgslRenderer(Renderer):
    """An offset is an i32, because no binding is longer."""

    types = {BOOL: "bool", I32: "i32", U32: "u32", F32: "f32", PAIR: _VECTORS[8], QUAD: _VECTORS[16], OFFSET: "i32"}
    templates = Renderer.templates | {
        "&.bool": "{0} & {1}",
        "|.bool": "{0} | {1}",
        "^.bool": "{0} != {1}",
        "negate.u32": "0u - {0}",
        "convert": "{type}({0})",
        "bitcast": "bitcast<{type}>({0})",
        "where": "select({2}, {1}, {0})",
        "offset": "{0} * {1}",
        "pair": "vec2<u32>({0}, {1})",
        "quad": "vec4<u32>({0}, {1}, {2}, {3})",
        "round": "round({0})",
        "from_half": "from_half({0})",
        "to_half": "to_half({0})",
        "plain_dot": "plain_dot({0}, {1}, {2})",
        "packed_dot": "dot4I8Packed({0}, {1}) + {2}",
        "shuffle_xor": "subgroupShuffleXor({0}, {1}u)",
        "barrier": "workgroupBarrier();",
        "forever": "loop {{",
    }

    def __init__(self, routine: Routine, pattern: Pattern, table_space: str = "storage") -> None:
        """Tables are bound, since a constant array that is indexed at run time is copied for each thread."""
        super().__init__(routine)
        self.helpers = {
            "from_half": "fn from_half(bits: u32) -> f32 { return unpack2x16float(bits).x; }",
            "to_half": _TO_HALF,
            "plain_dot": _PLAIN_DOT,
        }
        self._arrays: dict[Storage, _Array] = {}
        self._starts: dict[Storage, str] = {}  # in bytes
        self._variables: list[str] = []
        buffers = operands(routine)
        for number, (is_writable, positions) in enumerate(pattern, 1):
            members = [buffers[at] for at in positions]
            array = self._array(members)
            space = f"storage, {'read_write' if is_writable else 'read'}"
            self._variables.append(f"@group(0) @binding({number}) var<{space}> {array.name}: array<{array.element}>;")
            self._starts |= {member: f"arguments.{member.name}_offset" for member in members}
        if routine.tables:
            *starts, stop = table_offsets(routine)
            self._arrays |= dict.fromkeys(routine.tables, _Array("tables", _VECTORS[16], 16))
            self._starts |= {table: f"{start}i" for table, start in zip(routine.tables, starts, strict=True) if start}
            declared = f"var<{table_space}> tables: array<vec4<u32>, {stop // 16}>;"
            self._variables.append(f"@group(0) @binding({len(pattern) + 1}) {declared}")
        for storage in routine.shared.values():
            array = self._array([storage])
            self._variables.append(
                f"var<workgroup> {array.name}: array<{array.element}, {storage.nbytes // array.size}>;"
            )

    def _array(self, members: Sequence[Storage]) -> _Array:
        array = _array_for(f"{'_'.join(member.name for member in members)}_data", members)
        self._arrays |= dict.fromkeys(members, array)
        return array

    def preamble(self) -> Iterator[str]:
        if any(array.element == _HALF for array in self._arrays.values()):
            yield "enable f16;"
        yield "struct Arguments {"
        yield "    first_group: i32,"
        yield from (f"    {scalar.name}_: {self.types[scalar.type]}," for scalar in scalars(self.routine))
        yield from (f"    {storage.name}_offset: i32," for storage in operands(self.routine))
        yield "}"
        yield "@group(0) @binding(0) var<uniform> arguments: Arguments;"
        yield from self._variables

    def opening(self) -> Iterator[str]:
        yield f"@compute @workgroup_size({self.routine.threads})"
        builtins = "@builtin(local_invocation_index) in_group: u32, @builtin(workgroup_id) in_dispatch: vec3<u32>"
        yield f"fn {self.routine.name}_kernel({builtins}) {{"
        yield "    let thread_id = i32(in_group);"
        yield "    let group_id = arguments.first_group + i32(in_dispatch.x);"

    def scalar(self, scalar: Scalar) -> str:
        return f"arguments.{scalar.name}_"

    def literal(self, number: float, type: Type) -> str:
        if type != I32:
            return super().literal(number, type)
        return f"{number}i" if number >= 0 else f"i32({number})"

    def declaration(self, name: str, type: Type, value: str, *, is_variable: bool) -> str:
        return f"var {name}: {self.types[type]} = {value};" if is_variable else f"let {name} = {value};"

    def loop(self, index: str, start: str, stop: str, step: str, unroll: int) -> str:
        return f"for (var {index} = {start}; {index} < {stop}; {index} += {step}) {{"

    def _index(self, storage: Storage, offset: str | None, index: str, size: int) -> str:
        """From the start of the storage's array."""
        parts = [part for part in (self._starts.get(storage), offset) if part]
        if not parts:
            return index
        return f"{_shifted(f'({parts[0]} + {parts[1]})' if parts[1:] else parts[0], 1, size)} + {index}"

    def _function(self, name: str, signature: str, body: str) -> str:
        self.helpers[name] = f"fn {name}{signature} {{ {body} }}"
        self.use_helper(name)
        return name

    def load(self, storage: Storage, offset: str | None, index: str, size: int) -> str:
        array, at = self._arrays[storage], self._index(storage, offset, index, size)
        if array.element == _VECTORS.get(size):
            return f"{array.name}[{at}]"
        signature, body = f"(at: i32) -> {_VECTORS[max(size, 4)]}", f"return {_loaded(array, size)};"
        return f"{self._function(f'{array.name}_load{size}', signature, body)}({at})"

    def store(self, storage: Storage, offset: str | None, index: str, size: int, value: str) -> str:
        array, at = self._arrays[storage], self._index(storage, offset, index, size)
        if array.element == _VECTORS.get(size):
            return f"{array.name}[{at}] = {value};"
        signature, body = f"(at: i32, value: {_VECTORS[max(size, 4)]})", " ".join(_stored(array, size))
        return f"{self._function(f'{array.name}_store{size}', signature, body)}({at}, {value});"

    def store_half(self, storage: Storage, offset: str | None, index: str, size: int, value: str) -> str:
        """`value` is exactly an F16 already."""
        if (array := self._arrays[storage]).element == _HALF:
            return f"{array.name}[{self._index(storage, offset, index, size)}] = f16({value});"
        return self.store(storage, offset, index, size, f"pack2x16float(vec2({value}, 0.0f))")
