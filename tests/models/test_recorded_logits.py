"""Each architecture against the logits that transformers gave."""

import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.core.devices.backends import Backends
from pyllama.core.devices.placement import ContextBudget
from pyllama.core.running.context import Context
from pyllama.ggml import ReferenceBackend
from tests.support import engine, probes, tiny


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_small_models(tmp_path, name):
    logits = engine.logits_of(engine.tiny_gguf(tmp_path, name), tiny.TOKENS)[probes.TINY_ROWS]
    errors = {other: engine.relative_error(logits, probes.recorded("logits")[other]) for other in tiny.CONFIGS}
    assert errors.pop(name) < 1e-3
    assert min(errors.values()) > 2e-2  # so a setting that was ignored would fail


@pytest.mark.parametrize("name", ["llama-yarn", "gpt2"])
def test_small_models_on_the_reference_backend(tmp_path, name):
    from pyllama.core.batch import BatchRequest

    usual = core_context(engine.context(engine.load(engine.tiny_gguf(tmp_path, name))))
    context = Context(usual.model, usual.options, Backends(ReferenceBackend(), usual.model, ContextBudget()))
    context.decode(BatchRequest(tiny.TOKENS, outputs=[True] * len(tiny.TOKENS)))
    assert engine.relative_error(context.all_logits()[probes.TINY_ROWS], probes.recorded("logits")[name]) < 1e-3


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("llama-linear", {"rope_freq_scale": 0.25}),
        (
            "llama-yarn",
            {"rope_freq_scale": 0.125, "yarn_orig_ctx": 128, "rope_scaling_type": api.LLAMA_ROPE_SCALING_TYPE_YARN},
        ),
    ],
)
def test_rope_scaling_can_come_from_the_context(tmp_path, name, params):
    logits = engine.logits_of(engine.tiny_gguf(tmp_path), tiny.TOKENS, **params)[probes.TINY_ROWS]
    assert engine.relative_error(logits, probes.recorded("logits")[name]) < 1e-3


@pytest.mark.parametrize(
    ("name", "type", "limit"), [(probes.SMOL, "BF16", 1e-5), (probes.GPT2, "F32", 1e-5), (probes.SMOL, "Q8_0", 5e-3)]
)
def test_real_models(from_hub, name, type, limit):
    tokens, top, log_p = (
        probes.recorded("logits")[f"{name.split('/')[1]}.{part}"] for part in ("tokens", "top", "log_p")
    )
    model = engine.load(from_hub(f"{name}:{type}"))
    assert api.llama_tokenize(api.llama_model_get_vocab(model), probes.PROSE, True, False) == tokens.tolist()
    logits = engine.decode_all(engine.context(model), tokens.tolist())
    assert engine.mean_kl(log_p, np.take_along_axis(logits, top, 1)) < limit
