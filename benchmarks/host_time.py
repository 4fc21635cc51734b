"""Count what a CUDA card asks of the host, over a driver library that does nothing. Run it in .venv-emulated."""

import argparse
import gc
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

import include_api as api
from benchmarks import pages
from benchmarks.gpu.models import MODELS, RandomModel
from pyllama.api.context import core_context
from pyllama.backends.cpu.host import cpu_name
from pyllama.backends.devices import named_device
from pyllama.common.generation import Engine, GenerationParams
from pyllama.common.sampling import SamplingOptions
from pyllama.ggml.gguf.writer import PlannedFile, PlannedTensor
from tests.gpu.cuda import emulation

HEADINGS = ("Model", "Launches a layer", "Graphs, once", "New length", "At worst", "A token", "In the engine")
N_CTX, DEPTH = 8192, 2000
_SHARPNESS = (1.1, 1.5, 2.0, 3.0, 4.0)  # exponents of Zipf's law: min-p 0.05 leaves from 15 tokens to 2


class _SparseFile:
    """Seeks over tensors, which the writer gives as memory views, and so leaves holes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.tell = file, file.tell

    def write(self, data: bytes | memoryview) -> int:
        if isinstance(data, bytes):
            return self._file.write(data)
        self._file.seek(data.nbytes, os.SEEK_CUR)
        return data.nbytes


def write_sparse(model: RandomModel, path: Path) -> None:
    def zeros(tensor: PlannedTensor) -> PlannedTensor:
        return PlannedTensor(tensor.name, tensor.shape, tensor.type, lambda: [np.zeros(tensor.nbytes, np.uint8)])

    with path.open("wb") as file:
        PlannedFile(model.keys(), list(map(zeros, model.tensors()))).write(_SparseFile(file))
        file.truncate()


def give_realistic_candidates(driver: Any) -> None:
    """A null card returns nothing. So each download is made as usual, and its result replaced, within the timing."""
    download, rng = driver.download, np.random.default_rng(0)

    @cache
    def results(shape: tuple[int, ...]) -> Callable[[], tuple[np.ndarray, bytes]]:
        """An array to download into, and what is given in its place."""
        rows, parts, k = shape
        assert parts == 2, "only top candidates should be downloaded"
        falling = [(20 - power * np.log(np.arange(1, k + 1)), 300 + rng.permutation(30000)[:k]) for power in _SHARPNESS]
        made = [np.array([one] * rows, np.float32) for one in falling]
        return itertools.cycle([(np.empty_like(one), one.tobytes()) for one in made]).__next__

    def replaced(out: np.ndarray, source: Any) -> None:
        ignored, data = results(out.shape)()
        download(ignored, source)
        out.data.cast("B")[:] = data

    driver.download = replaced


@cache
def null_card() -> emulation.Counts:
    counts, device = emulation.install(null=True), named_device("CUDA0")
    device.fault = lambda: None  # a card that computes nothing would fail its self-test
    give_realistic_candidates(device.library.driver)
    return counts


class Host:
    """A model on the null card, from a sparse file that is written in `folder`."""

    def __init__(self, model: RandomModel, folder: Path) -> None:
        write_sparse(model, path := model.path(folder))
        self._counts = null_card()
        self._n_layers = model.config["num_hidden_layers"]
        self._model = api.llama_model_load_from_file(path, api.llama_model_params(devices=["CUDA0"], n_gpu_layers=999))
        self._vocab = api.llama_model_get_vocab(self._model)._target

    def _context(self) -> api.llama_context:
        return api.llama_init_from_model(self._model, api.llama_context_params(n_ctx=N_CTX))

    def _decode(self, ctx: api.llama_context, count: int) -> float:
        """In seconds of this thread."""
        batch, started = api.llama_batch_get_one([300] * count), time.thread_time()
        if api.llama_decode(ctx, batch):
            raise SystemExit("error: a batch did not fit")
        return time.thread_time() - started

    def launches_per_layer(self) -> float:
        """All of a token's, with the embedding, the head and the candidates. Its first run launches each by itself."""
        counts, ctx = self._counts, self._context()
        self._decode(ctx, DEPTH)
        before = counts.kernel_launches
        self._decode(ctx, 1)
        return (counts.kernel_launches - before) / self._n_layers

    def new_lengths(self, count: int) -> tuple[float, list[float]]:
        """The seconds for a context's first prompt and first token, which build its two graphs, and for later lengths.

        Another context has compiled the kernels that they need.
        """
        lengths = np.random.default_rng(0).permutation(np.unique(np.geomspace(2, 511, count).astype(int))).tolist()
        for _ in range(2):
            ctx, seconds = self._context(), []
            first = self._decode(ctx, 512) + self._decode(ctx, 1)
            gc.collect()  # or a pause for what loading left behind would be put down to one of the lengths
            for length in lengths:
                api.llama_memory_clear(api.llama_get_memory(ctx), False)
                seconds.append(self._decode(ctx, length))
        return first, seconds

    def flat_token(self, count: int) -> float:
        """The mean seconds for llama_batch_get_one, llama_decode and llama_sampler_sample."""
        ctx, chain, token = self._context(), api.llama_sampler(SamplingOptions(seed=1).chain(self._vocab)), 300
        self._decode(ctx, DEPTH)

        def step() -> None:
            nonlocal token
            api.llama_decode(ctx, api.llama_batch_get_one([token]))
            token = api.llama_sampler_sample(chain, ctx, -1)

        return _mean_seconds(step, count)

    def engine_token(self, count: int) -> float:
        """The same for a step of the generation loop, which also schedules, detokenizes and looks for stops."""
        engine = Engine(core_context(self._context()))
        engine.submit(job := engine.job([300] * DEPTH, GenerationParams(SamplingOptions(seed=1))))
        seconds = _mean_seconds(engine.step, count)
        if job.reply.finish_reason:
            raise SystemExit(f"error: the reply ended early: {job.reply.error or job.reply.finish_reason}")
        return seconds


def _mean_seconds(step: Callable[[], object], count: int) -> float:
    for _ in range(100):
        step()
    started = time.thread_time()
    for _ in range(count):
        step()
    return (time.thread_time() - started) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="8B,30B-A3B", help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--lengths", type=int, default=60, help="about how many new lengths are timed")
    parser.add_argument("--tokens", type=int, default=1900, help=f"that are timed, after {DEPTH}")
    parser.add_argument("--write", action="store_true", help="put the table in the docs")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for model in (MODELS[name] for name in args.models.split(",")):
            host = Host(model, Path(folder))
            launches, (first, lengths) = host.launches_per_layer(), host.new_lengths(args.lengths)
            new = [f"{1e3 * of(lengths):.1f} ms" for of in (statistics.median, max)]
            tokens = [f"{1e3 * of(args.tokens):.3f} ms" for of in (host.flat_token, host.engine_token)]
            rows.append([model.label, f"{launches:.2f}", f"{1e3 * first:.0f} ms", *new, *tokens])
    print(table := pages.table(HEADINGS, rows))
    if args.write:
        pages.replace_section("backends.md", "host-time", f"{cpu_name()}.\n\n{table}")


if __name__ == "__main__":
    main()
