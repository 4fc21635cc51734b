"""What the checks of multi-token prediction share."""

import numpy as np

import include_api as api
from pyllama.api.context import core_context
from pyllama.api.model import core_model
from pyllama.common.generation import Engine, GenerationParams, Speculation
from pyllama.runtime.model import open_mtp_layer
from tests.support import engine, probes
from tests.support.architectures import EXACT, TOKENS

NAMES = ("qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2-glm", "hy_v3", "mellum", "cohere2moe", "deepseek32")
READ, N_DRAFTED = 50, 3  # of TOKENS: those that the model reads, and those that the MTP layer then goes on with
RECORDING = probes.RECORDED / "mtp.npz"


def mtp_engine(model, n_max=4, **sizes):
    layer = open_mtp_layer(core_model(model), api.llama_model_default_params())
    return Engine(core_context(engine.context(model, **sizes)), Speculation(n_max, mtp_layer=layer))


def read(loop, tokens, slot=0):
    return loop.run([(tokens, GenerationParams(max_tokens=1, slot=slot))])[0]


def draft_logits(loop, slot=0):
    """After the slot has read TOKENS[:READ]."""
    drafter = loop._speculator._mtp_drafter
    assert drafter.catch_up({slot: TOKENS[: READ + 1]}, N_DRAFTED)
    return np.stack([drafter.logits({slot: TOKENS[: READ + 1 + depth]})[slot] for depth in range(N_DRAFTED)])


def fresh_draft_logits(path):
    loop = mtp_engine(engine.load(path), **EXACT)
    read(loop, TOKENS[:READ])
    return draft_logits(loop)
