"""One compiled graph serves every count on the device, with the bits of a graph that is compiled for that count."""

from unittest.mock import patch

import numpy as np

from pyllama.backends.gpu import program
from pyllama.core.running import runner
from pyllama.ggml import Graph, placeholder
from tests.gpu.test_architectures import file_of
from tests.support import engine
from tests.support.lengths import SIZES, decode_batches


def test_no_count_builds_or_fuses_a_graph(tmp_path, device):
    model = engine.load(file_of(tmp_path, "qwen3moe", "Q8_0"), devices=[device], n_gpu_layers=99)

    def fusions_and_logits():
        with patch.object(program, "fuse", side_effect=program.fuse) as fusing:
            logits = decode_batches(engine.context(model, **SIZES))
        return fusing.call_count, logits

    count, found = fusions_and_logits()
    assert count == 2
    with patch.object(runner, "row_capacity", lambda rows, usual=0: rows):
        count, expected = fusions_and_logits()
    assert count > 2
    np.testing.assert_array_equal(found, expected)


def test_a_model_that_is_split_with_the_cpu_is_fused_twice(tmp_path, device):
    path = file_of(tmp_path, "qwen3", "F32")
    split, plain = engine.load(path, devices=[device], n_gpu_layers=2), engine.load(path, devices=[])
    with patch.object(program, "fuse", side_effect=program.fuse) as fusing:
        found = decode_batches(engine.context(split, **SIZES))
    assert fusing.call_count == 2
    assert engine.relative_error(found, decode_batches(engine.context(plain, **SIZES))) < 2e-3


def test_a_plan_outlasts_the_next_only_once_it_has_run_twice(device):
    backend, x = device.backend(), placeholder((1, 4))
    programs = [backend.compile(Graph([x + x])) for _ in range(3)]
    for at in (0, 0, 1, 2):
        programs[at].run({x: np.ones((1, 4))})
    assert set(backend.arena.plans) == {programs[0], programs[2]}
    assert programs[1].run({x: np.ones((1, 4))})[0].tolist() == [[2] * 4]
    assert set(backend.arena.plans) == {programs[0], programs[1]}
