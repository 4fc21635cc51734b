"""The size of a context that was given none."""

import logging
import re

import numpy as np
import pytest

import include_api as api
from pyllama import Llama
from pyllama.api.model import core_model
from pyllama.backends.cpu import host
from pyllama.core.devices.context_size import HostFootprint
from pyllama.core.devices.footprint import Footprint
from pyllama.core.devices.placement import ContextBudget
from pyllama.ggml import constant
from tests.support import architectures, commands, engine, tiny
from tools.server import flags as server_flags
from tools.server import main as server

GIB, TRAINED = 1 << 30, 1 << 22
CELL_BYTES = 2 * 2 * 4 * 512 * 2  # layers, keys and values, heads, their width, and F16: 64 GiB in all
RAW = "-no-cnv", "-n", "1", "--temp", "0"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    sizes = {"head_dim": 512, "num_key_value_heads": 4, "max_position_embeddings": TRAINED}
    return engine.tiny_gguf(tmp_path_factory.mktemp("long"), sizes=sizes)


@pytest.fixture
def machine(monkeypatch):
    return lambda nbytes: monkeypatch.setattr(host, "total_memory", lambda: int(nbytes))


def size_of(path, **params):
    return api.llama_n_ctx(engine.context(engine.load(path), **{"n_ctx": 0} | params))


def served(*words):
    return server._load(server_flags.make_parser().parse(list(map(str, words))))


@pytest.mark.parametrize("gibibytes", [2, 8, 32])
def test_the_default_takes_most_of_three_quarters_of_memory(path, machine, caplog, gibibytes):
    machine(gibibytes * GIB)
    size = size_of(path)
    assert 0.6 < size * CELL_BYTES / (gibibytes * GIB) < 0.75
    assert f"holds {size} tokens, not the model's {TRAINED}, to fit {gibibytes}.0 GiB" in caplog.text
    assert size_of(path, type_k=api.GGML_TYPE_Q8_0, type_v=api.GGML_TYPE_Q8_0) / size > 1.8


def test_a_size_that_is_named_or_that_fits_is_kept(path, machine, caplog):
    machine(GIB)
    assert size_of(path, n_ctx=200_000) == Llama(path, n_ctx=200_000).n_ctx() == 200_000
    assert served("-m", path, "-c", 200_000).context.max_seq_len == 200_000
    machine(128 * GIB)
    assert size_of(path) == TRAINED
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_every_way_in_is_fitted(path, machine):
    machine(4 * GIB)
    sizes = [
        Llama(path, n_ctx=0).n_ctx(),
        served("-m", path).context.max_seq_len,
        served("-m", path, "-c", 0).context.max_seq_len,
    ]
    for name, *words in (("llama-cli", *RAW), ("llama-cli", "-c", 0, *RAW)):
        done = commands.run_here(name, "-m", path, "-p", "a", *words)
        sizes.append(int(re.search(rb"the context holds (\d+) tokens", done.stderr)[1]))
    assert all(2.5 * GIB < size * CELL_BYTES < 3 * GIB for size in sizes)


def test_a_limit_on_the_process_counts(path):
    pytest.importorskip("resource")
    source = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        from pyllama import Llama
        llm = Llama(sys.argv[1], n_ctx=0)
        print(llm.n_ctx(), llm([5], max_tokens=1)["usage"]["prompt_tokens"])
    """
    size, n_read = map(int, commands.script(source, path).stdout.split())
    assert (size * CELL_BYTES < 3 * GIB, n_read) == (True, 1)


def test_the_weights_count_and_a_model_too_large_for_memory_still_gets_a_context(path, machine, monkeypatch):
    machine(8 * GIB)
    model = engine.load(path)

    def size(weights):
        monkeypatch.setitem(core_model(model).tensors, "more", constant(np.zeros(1)))
        monkeypatch.setattr(
            type(core_model(model).tensors["more"]), "nbytes", property(lambda t: weights * (t.size == 1))
        )
        return api.llama_n_ctx(engine.context(model, n_ctx=0))

    assert 2.5 * GIB < size(3 * GIB) * CELL_BYTES < 3 * GIB
    assert GIB / 4 < size(20 * GIB) * CELL_BYTES <= GIB / 2


def test_a_draft_model_and_kept_logits_share_the_memory(path, tmp_path, machine):
    machine(4 * GIB)
    draft = engine.tiny_gguf(
        tmp_path, sizes={"head_dim": 1024, "num_key_value_heads": 4, "max_position_embeddings": TRAINED}
    )
    for one in (Llama(path, n_ctx=0, draft_model=draft).engine, served("-m", path, "-md", draft).engine):
        cells = one.max_seq_len + 2 * one.speculation.draft.max_seq_len
        assert 2.4 * GIB < cells * CELL_BYTES < 3 * GIB
    assert Llama(path, n_ctx=0, logits_all=True).n_ctx() * (CELL_BYTES + 4 * tiny.N_VOCAB) < 3 * GIB


def test_state_of_the_whole_context_opens_in_a_fitted_one_under_longrope(path, tmp_path, machine):
    """A context of up to the original length would take the other factors."""
    keys = {"llama.rope.scaling.type": "longrope", "llama.rope.scaling.original_context_length": 8192}
    factors = {f"rope_factors_{name}.weight": constant(np.full(256, n)) for name, n in (("long", 4), ("short", 1))}
    file = engine.rewrite(path, tmp_path / "longrope.gguf", keys, factors)
    whole = Llama(file, n_ctx=TRAINED)
    whole.eval(tiny.TOKENS[:9])
    machine(560 << 20)
    fitted = Llama(file, n_ctx=0)
    fitted.load_state(whole.save_state())
    assert (fitted.n_ctx(), fitted.n_tokens) == (8448, 9)


def test_a_prompt_cache_longer_than_the_default_opens_and_a_longer_prompt_is_explained(path, tmp_path, machine):
    words = "llama-cli", "-m", path, "-p", "b" * 600, *RAW
    cache = "--prompt-cache", tmp_path / "cache"
    expected = commands.output_here(*words, "-c", 1024, *cache)
    machine(20 << 20)
    fault = commands.run_here(*words).stderr.decode()
    assert f"holds 256. That size was chosen to fit memory: -c can raise it to the model's {TRAINED}" in fault
    assert commands.output_here(*words, *cache) == expected


@pytest.mark.parametrize(
    "name",
    ["gemma3", "gemma4", "mamba2", "qwen35", "deepseek2-v3", "qwen3moe", "gpt-oss", "rwkv7", "glm-dsa", "deepseek4"],
)
def test_the_estimate_covers_what_a_context_allocates(tmp_path, name):
    checkpoint = architectures.write_checkpoint(tmp_path / name, name, architectures.recorded(name)[0])
    model = core_model(engine.load(architectures.converted(checkpoint)))
    for use in (ContextBudget(20_000), ContextBudget(20_000, n_seq_max=8, swa_full=True)):
        estimate, measured = HostFootprint(model, use), Footprint(model, use)
        assert estimate.cache(use.n_ctx) >= measured.cells.total() + measured.states.total()
        assert estimate.scratch(use.n_ctx) >= measured.scratch + measured.output_scratch
