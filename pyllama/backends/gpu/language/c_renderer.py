"""What CUDA C and OpenCL C have in common."""

from collections.abc import Iterator

from pyllama.backends.gpu.language.renderer import Renderer
from pyllama.backends.gpu.language.routine import BOOL, F32, I32, OFFSET, PAIR, QUAD, U32, Storage, Type

_PIECES = {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}


class CRenderer(Renderer):
    """A buffer is a pointer to bytes. The preamble defines u8, u16, u32 and i64."""

    types = {BOOL: "bool", I32: "int", U32: "u32", F32: "float", PAIR: "uint2", QUAD: "uint4", OFFSET: "i64"}
    spaces: dict[str, str]  # a pointer's qualifier, by `Storage.space`
    templates = Renderer.templates | {
        "convert": "({type}){0}",
        "where": "{0} ? {1} : {2}",
        "offset": "(i64){0} * {1}",
        "min.f32": "fmin({0}, {1})",
        "max.f32": "fmax({0}, {1})",
        "abs.f32": "fabs({0})",
        "round": "rint({0})",
        "from_half": "from_half({0})",
        "to_half": "to_half({0})",
        "forever": "for (;;) {{",
    }

    def declaration(self, name: str, type: Type, value: str, *, is_variable: bool) -> str:
        return f"{'' if is_variable else 'const '}{self.types[type]} {name} = {value};"

    def loop(self, index: str, start: str, stop: str, step: str, unroll: int) -> str:
        hint = f"#pragma unroll {unroll}\n" if unroll else ""
        return f"{hint}for (int {index} = {start}; {index} < {stop}; {index} += {step}) {{"

    def element(self, storage: Storage, offset: str | None, index: str, size: int) -> str:
        if storage.space == "table":
            return f"{storage.name}[{index}]"
        start = f"({storage.name} + {offset})" if offset else storage.name
        return f"(({self.spaces[storage.space]}{_PIECES[size]} *){start})[{index}]"

    def load(self, storage: Storage, offset: str | None, index: str, size: int) -> str:
        return self.element(storage, offset, index, size)

    def store(self, storage: Storage, offset: str | None, index: str, size: int, value: str) -> str:
        return f"{self.element(storage, offset, index, size)} = {value};"

    def tables(self, qualifier: str) -> Iterator[str]:
        for storage in self.routine.tables:
            assert storage.words is not None
            yield f"{qualifier} u32 {storage.name}[] = {{{', '.join(map(hex, storage.words.tolist()))}}};"
