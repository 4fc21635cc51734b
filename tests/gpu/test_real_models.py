"""A real model, within the limits that conformance sets for the CPU. Run with -s to see the figures."""

import numpy as np
import pytest

from pyllama.api.model import core_model
from pyllama.ggml import GgmlType
from tests.support import engine, placed_models, probes

LAYERS = 31  # with the output


@pytest.fixture(scope="module")
def truth(from_hub):
    """The published weights with a float32 cache on the CPU, which conformance compares with transformers."""
    path = from_hub(placed_models.name("BF16"))
    tokens, exact = placed_models.tokens(path), {"type_k": GgmlType.F32, "type_v": GgmlType.F32}
    return tokens, engine.decode_all(engine.context(engine.load(path, devices=[]), **exact), tokens)


@pytest.mark.parametrize("placement", ["whole", "half", "two devices"])
@pytest.mark.parametrize("type", placed_models.TYPES)
def test_smollm2_loses_no_more_than_in_llama_cpp(from_hub, truth, devices, type, placement):
    if placement == "two devices" and len(devices) < 2:
        pytest.skip("it takes a second device")
    used, n_layers = devices[: 1 + (placement == "two devices")], LAYERS // 2 if placement == "half" else LAYERS
    model = engine.load(from_hub(placed_models.name(type)), devices=used, n_gpu_layers=n_layers)
    placed = core_model(model).placement
    assert (placed.devices, placed.n_offloaded) == (used, n_layers)
    (tokens, expected), ctx = truth, engine.context(model)
    parts = (tokens[:192], tokens[192:196], *([token] for token in tokens[196:]))
    own = engine.mean_kl(expected, np.concatenate([engine.decode_all(ctx, part) for part in parts]))
    theirs = probes.recorded("llama_cpp_divergences")[type]
    print(f"\n{type}, {placement}: KL {own:.3g}; llama.cpp {theirs:.3g}")
    assert own < (1e-5 if type == "F16" else 1.1 * theirs)
