"""Each architecture's small model, wholly on the device, against the CPU."""

import numpy as np
import pytest

import include_api as api
from pyllama.ggml import GgmlType
from pyllama.ggml.scheduling import split_program
from tests.support import architectures, embedders, encoder_models, engine, tiny, tiny_encoders
from tests.support.architectures import CASES, EXACT, TOKENS


@pytest.fixture(autouse=True)
def nothing_falls_back(monkeypatch):
    divide = split_program.divide

    def undivided(graph, backends):
        segments = divide(graph, backends)
        assert len(segments) == 1, [segment.backend.name for segment in segments]
        assert segments[0].backend.name != "CPU"
        return segments

    monkeypatch.setattr(split_program, "divide", undivided)


def file_of(folder, name, recipe):
    if name in encoder_models.CONFIGS:
        return encoder_models.gguf(folder, name, recipe)
    if name == "bert":
        return tiny_encoders.gguf(folder)
    return architectures.gguf(folder, name, recipe)


def both(path, device):
    return engine.load(path, devices=[device], n_gpu_layers=99), engine.load(path, devices=[])


def logits(model, **params):
    """Of a prompt that fills more than a page, of three tokens at once, and of three one by one."""
    ctx = engine.context(model, **params)
    if api.llama_model_has_encoder(model):
        encoder_models.encode(ctx, TOKENS[:30])
    parts = (TOKENS[:70], TOKENS[70:73], *([token] for token in TOKENS[73:76]))
    return np.concatenate([engine.decode_all(ctx, part) for part in parts])


@pytest.mark.parametrize("name", [*CASES, *encoder_models.DECODERS])
def test_logits_are_the_cpus(tmp_path, device, name):
    assert (
        engine.relative_error(*(logits(model, **EXACT) for model in both(file_of(tmp_path, name, "F32"), device)))
        < 1e-4
    )


@pytest.mark.parametrize("name", CASES)
def test_a_quantized_copy_is_as_near_to_the_model_as_on_the_cpu(tmp_path, device, name):
    """Each backend's roundings lead to others, and may send a token to another expert."""
    exact = logits(engine.load(file_of(tmp_path, name, "F32"), devices=[]), **EXACT)
    own, cpu = (
        np.median([*map(engine.relative_error, logits(model, n_ctx=256), exact)])
        for model in both(file_of(tmp_path, name, "Q8_0"), device)
    )
    assert own < 1.2 * cpu


@pytest.mark.parametrize("name", ["bert", *encoder_models.ENCODERS])
def test_encoders_states_are_the_cpus(tmp_path, device, name):
    def states(model):
        ctx = engine.context(model, pooling_type=api.LLAMA_POOLING_TYPE_NONE, **EXACT)
        encoder_models.encode(ctx, [*range(5, 35)])
        return api.llama_get_embeddings(ctx)

    assert engine.relative_error(*map(states, both(file_of(tmp_path, name, "F32"), device))) < 1e-4


@pytest.mark.parametrize("name", embedders.NAMES)
def test_embeddings_scores_and_unmasking_logits_are_the_cpus(tmp_path, device, name):
    own, cpu = (embedders.results(model, name) for model in both(embedders.gguf(tmp_path, name), device))
    assert max(engine.relative_error(own[kind], cpu[kind]) for kind in cpu) < 1e-4


@pytest.mark.parametrize("type", [GgmlType.F16, GgmlType.Q8_0], ids=lambda type: type.name)
def test_cells_are_shared_shifted_and_saved_on_the_device(tmp_path, device, type):
    path = engine.tiny_gguf(tmp_path, sizes={"head_dim": 64})
    params = {"n_ctx": 512, "n_seq_max": 2, "type_k": type, "type_v": type}

    def moved(model, to):
        ctx, other = engine.context(model, **params), engine.context(to, **params)
        engine.decode_all(ctx, tiny.TOKENS[:100])
        api.llama_memory_seq_cp(memory := api.llama_get_memory(ctx), 0, 1, -1, -1)
        api.llama_memory_seq_rm(memory, 1, 10, 30)
        api.llama_memory_seq_add(memory, 1, 30, -1, -20)
        api.llama_state_seq_set_data(other, api.llama_state_seq_get_data(ctx, 1), 0)
        return engine.decode_all(other, tiny.TOKENS[100:103])

    own, cpu = both(path, device)
    expected = moved(cpu, cpu)
    assert max(engine.relative_error(moved(*pair), expected) for pair in ((own, cpu), (cpu, own))) < 2e-3
