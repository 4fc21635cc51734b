"""The kernels that well-known models run on a large card, found by running them on a driver that only takes notes."""

import tempfile
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import NamedTuple

import include_api as api
from benchmarks.gpu.models import MODELS
from benchmarks.host_time import write_sparse
from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.driver import Driver
from pyllama.backends.gpu.language.kernel import Unit
from pyllama.backends.gpu.language.routine import Routine
from pyllama.ggml.backend import Memory

HOT_MODELS = {model.label: model for model in (*MODELS.values(), MODELS["8B"]._replace(recipe="Q8_0"))}
TOKENS = (1, 4, 16, 32, 64, 512)
_LAYERS = 4  # so that Q4_K_M has layers of each mix


class HotKernel(NamedTuple):
    unit: Unit
    routine: Routine
    tokens: list[int]  # the sizes of batch that it serves

    @property
    def products(self):
        """The compiled-in options of each matrix product in it."""
        shared = [dict(dict(part.options).get("of", ())) for part in self.unit.parts]
        return [options for options in shared if "matrix" in options]

    def __repr__(self):
        return f"{self.unit.name}{[one['type'].name for one in self.products]} for {self.tokens} tokens"


class _NotingDriver(Driver):
    name = description = version = "Noting"
    is_gpu, units, error_type = True, 132, OSError
    largest_allocation = total_memory = 80 << 30

    def __init__(self, features):
        super().__init__()
        self.features, self.launched = features, []

    def _nothing(self, *arguments): ...

    _open = _is_out_of_memory = upload = timer = _nothing

    def _turn(self):
        return nullcontext()

    def _memory(self):
        return Memory(self.total_memory, self.total_memory)

    def _allocate(self, nbytes):
        return object()

    def download(self, out, source):
        out[...] = 0

    def build(self, routine):
        return routine

    def plan(self, launches):
        return lambda: self.launched.extend(launch.kernel for launch in launches)


@cache
def _device(features):
    device = GpuDevice(_NotingDriver(features))
    device.fault = lambda: None
    return device


def hot_kernels(model, features, batches=TOKENS):
    device, found = _device(features), defaultdict(list)
    model, driver = model._replace(config=model.config | {"num_hidden_layers": _LAYERS}), device.library.driver
    with tempfile.TemporaryDirectory() as folder:
        write_sparse(model, path := model.path(Path(folder)))
        loaded = api.llama_model_load_from_file(path, api.llama_model_params(devices=[device], n_gpu_layers=99))
        ctx = api.llama_init_from_model(loaded, api.llama_context_params(n_ctx=4096))
        for tokens in batches:
            driver.launched.clear()
            assert api.llama_decode(ctx, api.llama_batch_get_one([300] * tokens)) == 0
            for routine in dict.fromkeys(driver.launched):
                found[routine].append(tokens)
        api.llama_free(ctx)
        api.llama_model_free(loaded)
    units = {routine: unit for unit, routine in device.library.kernels.items()}
    return [HotKernel(units[routine], routine, tokens) for routine, tokens in found.items()]
