"""Keeps printed kernels on disk. Tracing and printing a model's would add most of a second to every start."""

import hashlib
import inspect
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pyllama import ggml
from pyllama.backends import activations
from pyllama.backends.code_files import digest_of, read_sealed, write_sealed
from pyllama.backends.gpu.language import Features
from pyllama.backends.gpu.language.kernel import Unit, trace
from pyllama.backends.gpu.language.renderer import Renderer
from pyllama.backends.gpu.language.routine import Routine, Scalar, Storage, Type
from pyllama.files import cache_folder


@dataclass(eq=False)
class PrintedRoutine(Routine):
    """A kernel's source, with no body. Its parameters have only their names and types, and its shared memory a size."""

    source: str = ""


@cache
def _code_digest(renderer: type[Renderer]) -> str:
    """Of all the code that a kernel's source follows from."""
    own, graphs = Path(__file__).parent, Path(ggml.__file__).parent
    paths = [own / "panels.py", Path(activations.__file__), Path(inspect.getfile(renderer)), *graphs.glob("*.py")]
    folders = own / "kernels", own / "language", graphs / "quants", graphs / "ops"
    return digest_of(paths + [path for folder in folders for path in folder.glob("*.py")])


def cached_routine(unit: Unit, features: Features, renderer: type[Renderer]) -> Routine:
    """As `trace`, but a `PrintedRoutine` unless the kernel is from outside this package, and so may have changed."""
    if not all(part.function.__module__.startswith(f"{__package__}.kernels.") for part in unit.parts):
        return trace(unit, features)
    parts = [(function.__module__, function.__qualname__, options) for function, options in unit.parts]
    key = hashlib.sha256(repr((_code_digest(renderer), parts, unit.threads, features)).encode()).hexdigest()
    path = cache_folder() / "gpu-sources" / f"{unit.name}_{key[:24]}.bin"
    if (kept := read_sealed(path)) is None:
        routine = trace(unit, features)
        types = {one.name: one.type.value if isinstance(one, Scalar) else None for one in routine.parameters}
        write_sealed(
            path, kept := f"{json.dumps([types, routine.shared_bytes])}\n{renderer(routine).source()}".encode()
        )
    header, _, source = kept.decode().partition("\n")
    types, shared_bytes = json.loads(header)
    parameters = [Scalar(name, Type(type)) if type else Storage(name, "global") for name, type in types.items()]
    shared = {"all": Storage("all", "shared", shared_bytes)}
    return PrintedRoutine(unit.name, unit.threads, features, parameters, shared, source=source)


def source_of(routine: Routine, renderer: type[Renderer]) -> str:
    return routine.source if isinstance(routine, PrintedRoutine) else renderer(routine).source()
