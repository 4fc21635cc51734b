"""Which kernels some op cases call, found without a device."""

from pathlib import Path

from pyllama.backends.gpu import source
from pyllama.backends.gpu.lowering import fuse, step_of
from pyllama.ggml import ReferenceBackend
from tests.support.op_cases import Case

OUTSIDE_GRAPHS = (source.Unit("transfer.c"), source.Unit("limits.c"))


def steps_of(build):
    graph = fuse(Case(ReferenceBackend()).graph(build), units=2)
    return [step_of(node) for level in graph.levels() for node in level]


def uncalled(steps):
    """The kernels of graphs that none of the steps calls."""
    files = {path.name for path in Path(source.__file__).with_name("kernels").glob("*.c")}
    files -= {unit.file for unit in OUTSIDE_GRAPHS}
    every = {(file, name) for file in files for name in source.signatures(file)}
    return every - {(step.unit.file, step.signature.name) for step in steps}
