"""Each small vision projector, wholly on the device, against the CPU."""

import numpy as np
import pytest

from pyllama.backends.cpu import CpuBackend
from tests.support import cross_attention, engine, image_prompts, projectors
from tests.support.architectures import EXACT


@pytest.fixture
def both(tmp_path, device, monkeypatch):
    """An image's embeddings on the device, with no CPU to fall back on, and on the CPU."""

    def refuse(self, graph):
        pytest.fail(f"the CPU was given {graph.nodes}")

    def embeddings(name, recipe):
        files, image = projectors.files(tmp_path, name, recipe), projectors.image(*projectors.CASES[name].size)
        with monkeypatch.context() as patch:
            patch.setattr(CpuBackend, "compile_varying", refuse)
            own = projectors.embeddings(projectors.load(*files, devices=[device], n_gpu_layers=99), image)
        return own, projectors.embeddings(projectors.load(*files, devices=[]), image)

    return embeddings


@pytest.mark.parametrize("name", projectors.CASES)
def test_embeddings_are_the_cpus(both, name):
    assert engine.relative_error(*both(name, "F32")) < 1e-4


@pytest.mark.parametrize("name", projectors.CASES)
def test_a_quantized_copy_is_as_near_to_the_projector_as_on_the_cpu(both, name):
    _, exact = projectors.recorded(name)
    own, cpu = (engine.relative_error(one, exact) for one in both(name, "Q8_0"))
    assert own < 1.2 * cpu


def test_rotations_that_are_as_large_as_a_weight_do_not_draw_work_to_the_cpu(both, monkeypatch):
    """At Qwen's real sizes, those of any image over 800 pixels a side are."""
    monkeypatch.setattr("pyllama.ggml.scheduling.segments._LARGEST_PORTABLE", 1000)
    assert engine.relative_error(*both("qwen2vl", "F32")) < 1e-4


def test_images_that_are_read_by_cross_attention_give_the_recorded_logits(tmp_path, device, monkeypatch):
    files, name = projectors.files(tmp_path, "mllama"), "side by side"
    prompt = cross_attention.encoded(projectors.load(*files, devices=[]), cross_attention.PROMPTS[name])
    model = engine.load(files[0], devices=[device], n_gpu_layers=99)
    monkeypatch.setattr(CpuBackend, "compile_varying", lambda self, graph: pytest.fail(f"the CPU has {graph.nodes}"))
    logits = image_prompts.read(engine.context(model, **EXACT | {"n_ctx": 1024}), prompt)
    with np.load(cross_attention.RECORDING) as recorded:
        assert engine.relative_error(logits[:, : cross_attention.COLUMNS], recorded[name]) < 1e-3
