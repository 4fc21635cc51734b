"""Times one kind of work under several settings of the kernels' parameters, and checks each against the CPU.

Work is a small graph at a model's shapes, and a setting is a `Tuning`, so nothing here knows a kernel.
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu.models import RandomModel, random_weights
from pyllama.backends.costs import PeakRates
from pyllama.backends.cpu import CpuBackend
from pyllama.backends.gpu.backend import GpuBackend, GpuDevice
from pyllama.backends.gpu.matmul import Encode
from pyllama.backends.gpu.profile import kernel_cost
from pyllama.backends.gpu.tuning import DEFAULT_TUNING, TUNING_VALUES, Tuning
from pyllama.ggml import GgmlType, Graph, Tensor, constant, ops
from pyllama.ggml.ops import attention_ops, expert_ops
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Visibility
from pyllama.ggml.types import Shape, ceil_div
from tests.support.op_cases import Case

DEFAULT_SWEEPS = ("matmul slices=2,4,8", "attention groups_per_unit=2,8,16")

_SIZES = {"matmul": {"tokens"}, "attention": {"tokens", "depth"}, "norm": {"tokens"}}  # that each work takes
_SIZE_VALUES = {"tokens": range(1, 8193), "depth": range(1 << 20)}
_MAX_SETTINGS = 1000  # in one sweep
_MAX_USES, _NORMS, _TRIES = 256, 32, 5
_MAX_HEAD_TOKENS = 64  # a prompt asks for few logits
_GUARD = 64  # bytes after each temporary, which also keeps any from being reused
_TOLERANCE = 2e-3  # of the largest result. An activation on the edge of two 8-bit levels may be rounded to either.


class Sweep(NamedTuple):
    work: str
    values: dict[str, list[int]]


def parse_sweep(text: str) -> Sweep:
    """Such as "matmul tokens=1,8 slices=2,4,8"."""
    work, *words = text.split() or [""]
    if work not in _SIZES:
        raise argparse.ArgumentTypeError(f"{text!r} must begin with one of {', '.join(_SIZES)}")
    allowed, values = {name: _SIZE_VALUES[name] for name in sorted(_SIZES[work])} | TUNING_VALUES, {}
    for word in words:
        name, _, listed = word.partition("=")
        if name not in allowed or name in values:
            raise argparse.ArgumentTypeError(f"{name!r} is repeated, or is not one of {', '.join(allowed)}")
        for item in listed.split(","):
            if not (item.isdecimal() and len(item) < 10 and int(item) in allowed[name]):
                raise argparse.ArgumentTypeError(f"{name} takes numbers in {allowed[name]}, and not {item!r}")
        values[name] = list(dict.fromkeys(map(int, listed.split(","))))
    if math.prod(map(len, values.values())) > _MAX_SETTINGS:
        raise argparse.ArgumentTypeError(f"{text!r} has over {_MAX_SETTINGS} combinations")
    return Sweep(work, values)


def _weights(case: Case, name: str, type: GgmlType, shape: Shape, copies: int) -> list[Tensor]:
    """Equal matrices, each at its own address on a GPU."""
    data = np.concatenate([*random_weights(name, type, math.prod(shape), shape[-1] ** -0.5)])
    return list(case.backend.load([constant(data.reshape(*shape[:-1], -1), type) for _ in range(copies)]))


def _uses(cold_bytes: int, nbytes: int) -> int:
    return min(ceil_div(cold_bytes, nbytes), _MAX_USES)


class Matmul(NamedTuple):
    type: GgmlType
    shape: Shape
    is_gated: bool
    tokens: int
    chosen: int  # experts for each token, or 0

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{'gated' if self.is_gated else 'matmul'} {self.type.name} {shape}, tokens={self.tokens}"

    def build(self, case: Case, cold_bytes: int) -> list[Tensor]:
        nbytes, rows = (1 + self.is_gated) * self.type.nbytes(math.prod(self.shape)), self.tokens * (self.chosen or 1)
        copies, x = _uses(cold_bytes, nbytes), case.activations(rows, self.shape[-1])
        stacks = [_weights(case, name, self.type, self.shape, copies) for name in ("gate", "up")[: 1 + self.is_gated]]
        results, count = [], self.shape[0]
        for use in range(_uses(cold_bytes, nbytes * min(rows, count) // count) if self.chosen else copies):
            matrices = [stack[use % copies] for stack in stacks]
            if self.chosen:
                choices = [case.rng.choice(count, self.chosen, replace=False) for _ in range(self.tokens)]
                experts = case.indices(np.sort(choices, axis=None), count)
                first, *second = (expert_ops.expert_matmul(x, matrix, experts) for matrix in matrices)
            else:
                first, *second = (ops.matmul(x, matrix) for matrix in matrices)
            results.append(ops.activate(first, "silu", *second) if second else first)
        return results


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    width: int
    tokens: int
    depth: int

    def __str__(self) -> str:
        return f"attention {self.heads}/{self.kv_heads}x{self.width}, tokens={self.tokens} depth={self.depth}"

    def build(self, case: Case, cold_bytes: int) -> list[Tensor]:
        pages = ceil_div(self.depth + self.tokens, PAGE_CELLS)
        shapes = (pages, self.kv_heads, self.width, PAGE_CELLS), (pages, self.kv_heads, PAGE_CELLS, self.width)
        copies = _uses(cold_bytes, 4 * math.prod(shapes[0]))
        keys, values = (
            _weights(case, name, GgmlType.F16, shape, copies) for name, shape in zip("kv", shapes, strict=True)
        )
        table, last = case.indices([0] * self.tokens, 1), np.arange(self.depth, self.depth + self.tokens)
        sees = Visibility(case.indices([range(pages)], pages), table, case.indices(last, pages * PAGE_CELLS))
        queries = case.floats(self.tokens, self.heads, self.width)
        return [attention_ops.attention(queries, *cache, sees, 1.0) for cache in zip(keys, values, strict=True)]


class Norm(NamedTuple):
    """With the rounding to 8 bits that is fused to it. A small matmul shows the result."""

    width: int
    tokens: int

    def __str__(self) -> str:
        return f"norm {self.width}, tokens={self.tokens}"

    def build(self, case: Case, cold_bytes: int) -> list[Tensor]:
        x, [matrix] = case.floats(self.tokens, self.width), _weights(case, "", GgmlType.Q8_0, (16, self.width), 1)
        return [ops.matmul(ops.rms_norm(x, case.vector(self.width), 1e-5), matrix) for _ in range(_NORMS)]


Work = Matmul | Attention | Norm


def _works(kind: str, model: RandomModel, tokens: int, depth: int) -> Iterator[Work]:
    config = model.config
    if kind == "attention":
        yield Attention(config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"], tokens, depth)
    elif kind == "norm":
        yield Norm(config["hidden_size"], tokens)
    else:
        head = "token_embd.weight" if config.get("tie_word_embeddings") else "output.weight"
        for tensor in model.tensors():
            name, chosen = tensor.name, config["num_experts_per_tok"] if len(tensor.shape) == 3 else 0
            in_layer = name.startswith("blk.") and len(tensor.shape) > 1 and "ffn_gate." not in name
            if (in_layer and "ffn_gate_exps" not in name) or (name == head and tokens <= _MAX_HEAD_TOKENS):
                yield Matmul(tensor.type, tensor.shape, "ffn_up" in name, tokens, chosen)


def trials(sweeps: Sequence[Sweep], models: Sequence[RandomModel], depth: int) -> list[tuple[Work, Tuning]]:
    """Each distinct work of the models, under the default setting and then under each combination."""
    settings: dict[Work, dict[Tuning, None]] = {}
    for (kind, values), model in product(sweeps, models):
        lists = {name: own for name, own in values.items() if name in TUNING_VALUES}
        tunings = [Tuning(**dict(zip(lists, one, strict=True))) for one in product(*lists.values())]
        for sizes in product(values.get("tokens", [1]), values.get("depth", [depth])):
            for work in _works(kind, model, *sizes):
                settings.setdefault(work, {DEFAULT_TUNING: None}).update(dict.fromkeys(tunings))
    return [(work, tuning) for work, own in settings.items() for tuning in own]


def setting_name(tuning: Tuning) -> str:
    changed = [f"{name}={value}" for name, value in tuning._asdict().items() if value != getattr(DEFAULT_TUNING, name)]
    return " ".join(changed) or "default"


class Sweeper:
    """Keeps the last work's weights on the device, and the CPU's results for it. `limits` has those of `PeakRates`."""

    def __init__(self, device: GpuDevice, cold_bytes: int, limits: dict[str, float]) -> None:
        self._device, self._cold_bytes, self._work = device, cold_bytes, None
        self._limits = PeakRates(*(limits.get(name, math.inf) for name in PeakRates._fields))

    def _prepare(self, work: Work) -> None:
        self._graph = None  # frees the last weights first
        self._timed: dict[object, Tuning] = {}  # by their steps
        cpu, own = Case(CpuBackend(repack=False)), Case(self._device.backend())
        self._expected = cpu.backend.compile(Graph(work.build(cpu, self._cold_bytes))).run(cpu.feeds)
        self._work, self._graph, self._feeds = work, Graph(work.build(own, self._cold_bytes)), own.feeds

    def measure(self, work: Work, tuning: Tuning) -> dict[str, Any]:
        """The seconds of one use and their floor; or how the result is wrong; or the setting that it amounts to."""
        if work != self._work:
            self._prepare(work)
        backend, driver = GpuBackend(self._device.library, _GUARD, tuning), self._device.library.driver
        program = backend.compile(self._graph)
        steps = tuple(
            (*step[:2], *(one for one in step.arguments if isinstance(one, int | float))) for step in program.steps
        )
        if (earlier := self._timed.setdefault(steps, tuning)) != tuning:  # or noise would pick between the two
            return {"same_as": setting_name(earlier)}
        nbytes = program.layout.nbytes
        backend.arena.of_at_least(nbytes).write(0, np.full(nbytes, 0xFF, np.uint8))  # NaN, in what is never written
        pairs = zip(program.run(self._feeds), self._expected, strict=True)
        error = float(np.max([np.abs(own - cpu).max() / np.abs(cpu).max() for own, cpu in pairs]))
        if not error <= _TOLERANCE:
            return {"failure": f"wrong result, off by {error:.2g} of the largest"}
        # A norm is timed alone where it has a launch of its own.
        encodes = [at for at, nodes in enumerate(program.work) if nodes and isinstance(nodes[0].op, Encode)]
        timed = encodes if encodes and isinstance(work, Norm) else sorted({*range(len(steps))} - {*encodes})
        with driver.session():
            launches = list(program.launches())
            timer = driver.timer([launches[at] for at in timed], each=False)
            samples = [timer()[0] / len(self._expected) for _ in range(1 + _TRIES)][1:]
        costs = [kernel_cost(node, self._feeds)[1] for at in timed for node in program.work[at]]
        floor = sum(max(self._limits.floors(cost)) for cost in costs)
        record = {"seconds": statistics.median(samples), "floor": floor / len(self._expected)}
        return record | {"samples": samples, "error": error}
