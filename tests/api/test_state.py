import os
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.ggml import GgmlType
from tests.support import engine
from tests.support.engine import context, decode_all
from tests.support.states import resealed
from tests.support.tiny import TOKENS

RECORDED = Path(__file__).parents[1] / "recorded"


def filled(model, count=100, **params):
    ctx = context(model, **params)
    decode_all(ctx, TOKENS[:count])
    return ctx


@pytest.fixture(scope="module")
def state(tiny_model):
    return api.llama_state_get_data(filled(tiny_model))


def assert_refused(ctx, state, message, kind=api.StateError):
    decode_all(ctx, TOKENS[200:207])
    before = api.llama_state_get_data(ctx)
    with pytest.raises(kind, match=message):
        (api.llama_state_load_file if isinstance(state, Path) else api.llama_state_set_data)(ctx, state)
    assert api.llama_state_get_data(ctx) == before


@pytest.mark.parametrize("length", [100, 40, 170], ids=["same", "shorter", "longer"])
def test_a_prompt_after_saved_state_gives_a_cold_runs_logits(tiny_model, tmp_path, length):
    assert api.llama_state_save_file(filled(tiny_model), tmp_path / "state", np.array(TOKENS[:100]))
    ctx = context(tiny_model, n_ctx=170, n_seq_max=2, n_ubatch=16)
    decode_all(ctx, TOKENS[150:], 1)
    assert api.llama_state_load_file(ctx, os.fsencode(tmp_path / "state")) == TOKENS[:100]
    reused = min(100, length - 1)
    api.llama_memory_seq_rm(api.llama_get_memory(ctx), 0, reused, -1)
    cold = decode_all(context(tiny_model), TOKENS[:length])
    np.testing.assert_array_equal(decode_all(ctx, TOKENS[reused:length]), cold[reused:])
    assert os.listdir(tmp_path) == ["state"]


def test_a_sequence_moves_to_another_id_beside_others(tiny_model, tmp_path):
    source, ctx = filled(tiny_model), filled(tiny_model, 70, n_seq_max=3)
    decode_all(ctx, TOKENS[200:], 2)
    data = api.llama_state_seq_get_data(source, 0)
    assert api.llama_state_seq_set_data(ctx, bytearray(data + b"more"), 1) == api.llama_state_seq_get_size(source, 0)
    size = api.llama_state_seq_save_file(source, tmp_path / "one", 0, [7, 8])
    assert size == (tmp_path / "one").stat().st_size
    assert api.llama_state_seq_load_file(ctx, tmp_path / "one", 2) == [7, 8]
    cold = decode_all(context(tiny_model), TOKENS[:110])
    for sequence, start in enumerate((70, 100, 100)):
        np.testing.assert_array_equal(decode_all(ctx, TOKENS[start:110], sequence), cold[start:])


def test_flags_change_nothing_for_a_kv_cache(tiny_model):
    ctx = filled(tiny_model, n_seq_max=2)
    data = api.llama_state_seq_get_data(ctx, 0)
    for flags in range(4):
        assert api.llama_state_seq_get_data_ext(ctx, 0, flags) == data
        assert api.llama_state_seq_set_data_ext(ctx, data, 1, flags) == len(data)
        assert api.llama_state_seq_get_size_ext(ctx, 1, flags) == len(data)
    with pytest.raises(api.ArgumentError, match="FLAGS"):
        api.llama_state_seq_get_data_ext(ctx, 0, 4)


def test_shared_cells_stay_shared(tiny_model, state):
    source, ctx = (filled(tiny_model, n_ctx=104, n_seq_max=4) for _ in range(2))
    for sequence in (1, 2, 3):
        api.llama_memory_seq_cp(api.llama_get_memory(source), 0, sequence, -1, -1)
    data = api.llama_state_get_data(source)
    assert len(data) < 1.1 * len(state)
    api.llama_state_set_data(ctx, data)
    assert core_context(ctx).cache.pages.n_touched == 2
    assert api.llama_decode(ctx, engine.batch_of([(5, 100, [0, 3], True)])) == 0
    for sequence in (1, 2, 1):
        assert len(decode_all(ctx, [sequence], sequence)) == 1
    assert api.llama_decode(ctx, api.llama_batch_get_one([5])) == 1


def test_state_remembers_where_a_sequence_was_holed(tiny_model):
    source, ctx = filled(tiny_model), context(tiny_model)
    api.llama_memory_seq_rm(api.llama_get_memory(source), 0, 30, 40)
    api.llama_memory_seq_add(api.llama_get_memory(source), 0, 40, -1, -10)
    api.llama_state_set_data(ctx, api.llama_state_get_data(source))
    assert core_context(ctx).cache.pages.unmoved_length(0) == 30
    np.testing.assert_array_equal(decode_all(ctx, TOKENS[:5]), decode_all(source, TOKENS[:5]))
    api.llama_memory_seq_rm(api.llama_get_memory(ctx), 0, 30, -1)
    decode_all(ctx, TOKENS[:5])
    assert core_context(ctx).cache.pages.unmoved_length(0) == 35


def test_empty_state_empties(tiny_model):
    empty, ctx = context(tiny_model), filled(tiny_model, n_seq_max=2)
    decode_all(ctx, TOKENS[:5], 1)
    api.llama_state_seq_set_data(ctx, api.llama_state_seq_get_data(empty, 0), 1)
    assert [api.llama_memory_seq_pos_max(api.llama_get_memory(ctx), s) for s in (0, 1)] == [99, -1]
    api.llama_state_set_data(ctx, api.llama_state_get_data(empty))
    assert api.llama_memory_seq_pos_max(api.llama_get_memory(ctx), 0) == -1


def test_every_cut_and_every_changed_byte_is_refused(tiny_model):
    ctx = filled(tiny_model, 2)
    data = api.llama_state_get_data(ctx)
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            with pytest.raises(api.StateError):
                api.llama_state_set_data(ctx, damaged)
    assert api.llama_state_get_data(ctx) == data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "only 0 bytes"),
        (lambda data: data[:-64], r"should have \d+ bytes, but has \d+"),
        (lambda data: data + b"\n", r"should have \d+ bytes, but has \d+"),
        (lambda data: data[:9000] + bytes(8) + data[9008:], "checksum"),
        (lambda data: data[:8] + b"\x63" + data[9:], "version 99"),
        (lambda data: struct.pack("<III", 0x6767736E, 9, 0) + bytes(99), "session file of llama.cpp"),
        (lambda data: struct.pack("<III", 0x67677371, 2, 0), "sequence file of llama.cpp"),
        (lambda data: b"<html>", "not state"),
    ],
)
def test_a_bad_file_is_named(tiny_model, state, tmp_path, change, message):
    (tmp_path / "state").write_bytes(change(state))
    assert_refused(context(tiny_model), tmp_path / "state", message)


@pytest.mark.parametrize(
    "change",
    [
        lambda header, _: header.pop("rope"),
        lambda header, _: header.update(rope=[10**400] * len(header["rope"])),
        lambda header, _: header.update(sequences=7),
        lambda header, _: header.update(sequences=header["sequences"] * 2),
        lambda header, _: header["sequences"][0].update(id=-1),
        lambda header, _: header["sequences"][0].update(cells=2**40),
        lambda header, _: header["sequences"][0].update(unmoved="all"),
        lambda _, sections: sections.pop("1.values"),
        lambda _, sections: sections.update({"0.keys": sections["0.keys"][1:]}),
        lambda _, sections: sections["positions"].put(3, -1),
        lambda _, sections: sections["positions"].put(3, 50),
        lambda _, sections: sections["ranks"].put(3, 4),
        lambda _, sections: sections["members"].put(99, 100),
    ],
)
def test_inconsistent_state_with_a_right_checksum_is_refused(tiny_model, state, change):
    assert_refused(context(tiny_model), resealed(state, change), "is malformed")


def test_a_huge_header_is_refused_unread(tiny_model, state):
    huge = resealed(state, lambda header, _: header.update(more=" " * (4 << 20)))
    assert_refused(context(tiny_model), huge, "the limit is 4194304")


def test_state_that_does_not_fit_is_refused(tiny_model, state):
    assert_refused(context(tiny_model, n_ctx=99), state, "100 cells, but there is room for 99", api.ContextFullError)
    wide = context(tiny_model, n_seq_max=3)
    decode_all(wide, TOKENS[:3], 2)
    assert_refused(context(tiny_model, n_seq_max=2), api.llama_state_get_data(wide), "sequence 2, but n_seq_max is 2")
    assert_refused(context(tiny_model), api.llama_state_seq_get_data(wide, 2), "of a sequence, not of a context")


@pytest.mark.parametrize("params", [{"rope_freq_base": 501.0}, {"rope_freq_scale": 0.5}, {"yarn_attn_factor": 1.1}])
def test_other_rope_settings_are_refused(tiny_model, state, params):
    assert_refused(context(tiny_model, **params), state, "RoPE")


def test_a_fine_tune_is_another_model(tmp_path, state):
    def tune(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"][9, 9] += 0.1

    tuned = engine.load(engine.tiny_gguf(tmp_path, type=GgmlType.Q8_0, edit=tune))
    assert_refused(context(tuned), state, "another model")


def test_other_adapters_are_refused(tiny_model, state):
    ctx = context(tiny_model)
    api.llama_set_adapter_cvec(ctx, np.ones(64, np.float32), 64, 1, 1)
    assert_refused(ctx, state, "other adapters")
    assert_refused(context(tiny_model), api.llama_state_get_data(ctx), "other adapters")


def test_a_model_is_the_same_however_it_is_loaded(tmp_path):
    path = engine.tiny_gguf(tmp_path, type=GgmlType.Q8_0, sizes={"intermediate_size": 1056})  # large enough to sample
    state = api.llama_state_get_data(filled(engine.load(path), 3))
    renamed = engine.rewrite(path, tmp_path / "renamed.gguf", {"general.name": "other"})
    for file, params in (
        (path, {"use_extra_bufts": False}),
        (path, {"use_extra_bufts": False, "use_mmap": False}),
        (engine.split(path, str(tmp_path / "part"), 8)[1], {}),
        (renamed, {}),
    ):
        assert api.llama_state_set_data(context(engine.load(file, **params)), state) == len(state)


def test_bad_arguments_are_named(tiny_model, tmp_path):
    ctx = context(tiny_model)
    for call, kind, message in (
        (lambda: api.llama_state_set_data(ctx, "text"), api.ArgumentError, "expected the bytes"),
        (lambda: api.llama_state_seq_get_data(ctx, 1), api.ArgumentError, "no sequence 1"),
        (lambda: api.llama_state_seq_get_size(ctx, None), api.ArgumentError, "sequence id"),
        (lambda: api.llama_state_save_file(ctx, tmp_path / "a", [277]), api.ArgumentError, "token 0 is 277"),
        (lambda: api.llama_state_save_file(ctx, tmp_path / "no" / "a", []), api.OutputError, "cannot write"),
        (lambda: api.llama_state_load_file(ctx, tmp_path / "a"), api.StateError, "No such file"),
        (lambda: api.llama_state_load_file(ctx, tmp_path), api.StateError, "not a regular file"),
    ):
        with pytest.raises(kind, match=message):
            call()
    assert os.listdir(tmp_path) == []


def test_a_file_is_streamed(tmp_path):
    sizes = {"num_hidden_layers": 12, "head_dim": 16, "num_attention_heads": 64, "num_key_value_heads": 32}
    ctx = filled(engine.load(engine.tiny_gguf(tmp_path, type=GgmlType.Q8_0, sizes=sizes)), 300)
    tracemalloc.start()
    try:
        api.llama_state_save_file(ctx, tmp_path / "state", [])
        api.llama_state_load_file(ctx, tmp_path / "state")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "state").stat().st_size / 4


def test_a_file_of_version_1_still_opens(tmp_path):
    """Sequence 0 has five tokens, and sequence 1 shares three. Never record this file again."""
    model = engine.load(engine.tiny_gguf(tmp_path))
    ctx, cold = context(model, n_ctx=7, n_seq_max=2), decode_all(context(model), TOKENS[:6])
    assert api.llama_state_load_file(ctx, RECORDED / "state-v1.bin") == TOKENS[:5]
    for sequence, length in ((0, 5), (1, 3)):
        assert engine.relative_error(decode_all(ctx, [TOKENS[length]], sequence)[0], cold[length]) < 1e-3
