"""State belongs to every weight and key of its model, which is read for that once."""

import os
import shutil

import gguf
import pytest

import include_api as api
from pyllama.core.state import digest
from pyllama.files import watched
from tests.promises.models import TEXT, TOKENS, write_model
from tests.support import commands, engine
from tests.support.engine import context, decode_all


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path, "plain")


def state_of(path):
    ctx = context(engine.load(path))
    decode_all(ctx, TOKENS)
    return api.llama_state_get_data(ctx)


def edit(path):
    """One weight that the fingerprint does not sample, in place, and under the same modification time."""
    before = os.stat(path)
    [table] = [tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "token_embd.weight"]
    table.data[TOKENS[1], 3] += 0.001
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("keys", [{}, {"llama.rope.scaling.yarn_log_multiplier": 0.1}, {"other.setting": 1}])
def test_one_weight_or_key_makes_another_model(path, tmp_path, keys):
    state, other = state_of(path), engine.rewrite(path, tmp_path / "other.gguf", keys)
    if not keys:
        edit(other)
    with pytest.raises(api.StateError, match="another model"):
        api.llama_state_set_data(context(engine.load(other)), state)


def test_a_prompt_cache_of_a_model_with_another_embedding_is_refused_and_kept(path, tmp_path):
    arguments = ("llama-completion", "-m", path, "-p", TEXT, "-n", 1, "--prompt-cache", tmp_path / "cache")
    commands.output(*arguments, runner=commands.run_here)
    saved = (tmp_path / "cache").read_bytes()
    edit(path)
    assert "another model" in commands.refusal(*arguments, runner=commands.run_here)
    assert (tmp_path / "cache").read_bytes() == saved


@pytest.mark.parametrize(("tick", "expected"), [(-(10**9), 1), (10**12, 2)], ids=["settled", "just written"])
def test_weights_are_read_only_for_state_and_once_for_each_file(path, tmp_path, monkeypatch, tick, expected):
    engine.logits_of(path, TOKENS)  # so that the kernels are loaded from the usual cache
    readings, read = [], digest._weights_digest
    monkeypatch.setattr(digest, "_weights_digest", lambda model: readings.append(1) or read(model))
    monkeypatch.setattr(digest, "cache_folder", lambda: tmp_path / "cache")
    for name in ("_CLOCK_TICK_NS", "_COARSE_CLOCK_TICK_NS"):
        monkeypatch.setattr(watched, name, tick)
    ctx = context(engine.load(path))
    decode_all(ctx, TOKENS)
    size = api.llama_state_get_size(ctx)
    assert readings == []
    state = state_of(path)
    assert api.llama_state_set_data(context(engine.load(path)), state) == size
    assert len(readings) == expected
    copy = shutil.copy(path, tmp_path / "copy.gguf")
    edit(path)
    with pytest.raises(api.StateError, match="another model"):
        api.llama_state_set_data(context(engine.load(path)), state)
    assert api.llama_state_set_data(context(engine.load(copy)), state) == size
