"""A sequence's logits are bit-identical however they are computed."""

import numpy as np
import pytest

import include_api as api
from pyllama.backends.cpu import host
from pyllama.backends.cpu.isa import host_isas
from pyllama.ggml import GgmlType, GgufFile, constant
from tests.support import engine, tiny
from tests.support.op_cases import QUANTS, random_rows

TOKENS = np.random.RandomState(3).randint(3, 259, 530).tolist()  # past a micro-batch, and two attention chunks


@pytest.fixture(autouse=True)
def _threads_are_never_cut_down(monkeypatch):
    monkeypatch.setattr(host, "usable_threads", lambda: 8)


def assert_same_numbers(model, tokens):
    def run(n_ubatch, threads):
        ctx = engine.context(model, n_ctx=len(tokens), n_ubatch=n_ubatch, n_threads=threads, n_threads_batch=threads)
        return engine.decode_all(ctx, tokens)

    expected = run(512, 2)
    for n_ubatch, threads in ((1, 2), (7, 2), (7, 1), (512, 1), (13, 3)):
        assert np.array_equal(run(n_ubatch, threads), expected), (n_ubatch, threads)

    # Beside a neighbour that comes and goes, on interleaved pages, with logits for only some tokens.
    ctx = engine.context(model, n_ctx=2 * len(tokens), n_seq_max=2, n_ubatch=100)
    ours = [(token, at, [1], at % 3 == 0) for at, token in enumerate(tokens)]
    neighbour = [(token, at, [0], False) for at, token in enumerate(reversed(tokens))]
    mixed = [entry for at in range(0, len(tokens), 5) for entry in neighbour[at : at + 5] + ours[at : at + 5]]
    assert api.llama_decode(ctx, engine.batch_of(mixed)) == 0
    assert np.array_equal(api.llama_get_logits(ctx), expected[::3])

    # After a prefix that was cached by another sequence.
    memory = api.llama_get_memory(ctx)
    api.llama_memory_seq_rm(memory, 0, -1, -1)
    api.llama_memory_seq_cp(memory, 1, 0, 0, 150)
    assert np.array_equal(engine.decode_all(ctx, tokens[150:]), expected[150:])


def test_a_real_model(smol):
    assert_same_numbers(smol, TOKENS)


@pytest.mark.parametrize("isa", [isa.name for isa in host_isas()])
@pytest.mark.parametrize(
    ("name", "type"), [("llama-tied-biased", "Q8_0"), ("llama-wide-heads", "F16"), ("gpt2", "BF16"), ("gpt2", "Q8_0")]
)
def test_small_models_on_each_instruction_set(tmp_path, monkeypatch, isa, name, type):
    monkeypatch.setenv("PYLLAMA_CPU", isa)
    assert_same_numbers(engine.load(engine.tiny_gguf(tmp_path, name, GgmlType[type])), TOKENS[:300])


@pytest.mark.parametrize("half", [0, 1])
def test_models_that_mix_every_quantized_format(tmp_path, monkeypatch, half):
    monkeypatch.setitem(tiny.CONFIGS, "wide", tiny.CONFIGS["llama"] | {"hidden_size": 256, "intermediate_size": 256})
    source, rng = engine.tiny_gguf(tmp_path, "wide"), np.random.default_rng(0)
    matrices = [tensor for tensor in GgufFile(source).tensors.values() if len(tensor.shape) == 2]
    types = QUANTS[half::2] * 2
    mixed = {m.name: constant(random_rows(rng, type, *m.shape), type) for m, type in zip(matrices, types, strict=False)}
    assert_same_numbers(engine.load(engine.rewrite(source, tmp_path / "mixed.gguf", tensors=mixed)), TOKENS)


@pytest.mark.parametrize(
    "params", [{"use_mmap": False}, {"use_extra_bufts": False}, {"use_mmap": False, "use_extra_bufts": False}]
)
def test_however_the_weights_are_held(tiny_path, params):
    logits = engine.decode_all(engine.context(engine.load(tiny_path, **params)), TOKENS[:40])
    assert np.array_equal(logits, engine.logits_of(tiny_path, TOKENS[:40]))
