"""Which kernels some op cases call, found without a device."""

import importlib
import pkgutil

from pyllama.backends.gpu import kernels, lowering
from pyllama.backends.gpu.fusion import fuse, launch_groups
from pyllama.backends.gpu.kernels import gather, limits
from pyllama.backends.gpu.language import Features
from pyllama.backends.gpu.language.kernel import StagedKernel
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml import ReferenceBackend
from tests.support.op_cases import Case

PLAIN = Features()


def steps_of_graph(graph, features=PLAIN, units=2):
    target = Target(features, units)
    groups = [group for level in fuse(graph, target).levels() for group in launch_groups(level)]
    return [step for group in groups for step in lowering.steps_of(group, target)]


def steps_of(build, features=PLAIN, units=2):
    return steps_of_graph(Case(ReferenceBackend()).graph(build), features, units)


def uncalled(steps):
    """The kernels of graphs that none of the steps calls."""
    modules = [
        importlib.import_module(f"{kernels.__name__}.{one.name}") for one in pkgutil.iter_modules(kernels.__path__)
    ]
    every = {
        one
        for module in modules
        if module is not limits
        for one in vars(module).values()
        if isinstance(one, StagedKernel)
    }
    return {one.function.__name__ for one in every - {gather.repack}} - {step.unit.name for step in steps}
