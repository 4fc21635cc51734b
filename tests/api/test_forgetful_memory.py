"""The memory functions and saved state, for models that keep windows or recurrent states."""

import random
from functools import cache

import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.core.running import runner
from pyllama.errors import ArgumentError, ComputeError, StateError, UnsupportedError
from tests.api.test_state import resealed
from tests.support import engine, forgetful
from tests.support.forgetful import KINDS, ONE_THREAD, WINDOW

LENGTH = 420
TRUNK = forgetful.text(0, LENGTH)
TEXTS = [TRUNK[:at] + forgetful.text(at + 1, LENGTH - at) for at in (LENGTH, 0, 20, 150)]
PARTIAL = api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def opened(tiny_path):
    model_of = cache(lambda kind: forgetful.load(tiny_path, kind))

    def open_context(kind, **params):
        ctx = engine.context(model_of(kind), **{"n_ctx": 2000, "n_ubatch": 16} | ONE_THREAD | params)
        return ctx, api.llama_get_memory(ctx)

    return open_context


@pytest.fixture(scope="module")
def truth(opened):
    """Each text's logits, from one micro-batch in a cache that drops nothing."""
    return cache(lambda kind, text: engine.decode_all(opened(kind, n_ubatch=512, swa_full=True)[0], TEXTS[text]))


def read(ctx, tokens):
    assert api.llama_decode(ctx, api.llama_batch_get_one(tokens)) == 0


def fail_a_decode(ctx, entries):
    """In its last micro-batch, after the graph has written keys and states."""
    run, left = runner.Runner.run, [len(entries)]

    def failing(self, batch, *arguments):
        results = run(self, batch, *arguments)
        left[0] -= len(batch.tokens)
        if not left[0]:
            raise runner.not_finite("logits")
        return results

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ComputeError):  # noqa: PT012
        patch.setattr(runner.Runner, "run", failing)
        api.llama_decode(ctx, engine.batch_of(entries))


@every_kind
@pytest.mark.parametrize("seed", range(3))
def test_logits_are_those_of_a_fresh_reading_whatever_was_done(opened, truth, kind, seed):
    rng, n_rs_seq = random.Random(seed), seed * 2
    ctx, memory = opened(kind, n_seq_max=3, n_rs_seq=n_rs_seq, swa_full=seed == 1)
    held, saved = [[], [], []], []
    for _ in range(70):
        one, other = rng.sample(range(3), 2)
        length = len(held[one])
        match rng.choice(["read"] * 4 + ["fail", "cut", "cut", "copy", "save", "restore", "reopen"]):
            case "read" | "fail" as action:
                texts = {
                    s: rng.choice([t for t in range(4) if TEXTS[t][: len(held[s])] == held[s]]) for s in (one, other)
                }
                groups = [[one, other]] if not held[one] + held[other] else [[one], [other]]
                order = [group for group in groups for _ in range(rng.choice([1, 3, 16, 80]))]
                order = rng.sample(order, len(order)) if rng.random() < 0.5 else order
                after, entries, expected = [own.copy() for own in held], [], []
                for group in order:
                    if (at := len(after[group[0]])) < LENGTH:
                        entries.append((TEXTS[texts[group[0]]][at], at, group, True))
                        expected.append(truth(kind, texts[group[0]])[at])
                        for member in group:
                            after[member].append(entries[-1][0])
                if entries and action == "fail":
                    before = api.llama_state_get_data(ctx)
                    fail_a_decode(ctx, entries)
                    assert api.llama_state_get_data(ctx) == before
                elif entries:
                    assert api.llama_decode(ctx, engine.batch_of(entries)) == 0
                    np.testing.assert_array_equal(api.llama_get_logits(ctx), expected)
                    held = after
            case "cut":
                stop = max(length - rng.choice([1, 2, 4, 12, 100, LENGTH]), 0)
                if api.llama_memory_seq_rm(memory, one, stop, -1):
                    del held[one][stop:]
                else:
                    assert stop > 0
            case "copy":
                assert api.llama_memory_seq_rm(memory, other, -1, -1)
                api.llama_memory_seq_cp(memory, one, other, -1, -1)
                held[other] = held[one].copy()
            case "save":
                saved.append((held[one].copy(), api.llama_state_seq_get_data(ctx, one)))
                assert len(saved[-1][1]) == api.llama_state_seq_get_size(ctx, one)
            case "restore" if saved:
                tokens, data = rng.choice(saved)
                api.llama_state_seq_set_data(ctx, data, one)
                held[one] = tokens.copy()
            case "reopen":
                data = api.llama_state_get_data(ctx)
                ctx, memory = opened(kind, n_seq_max=3, n_rs_seq=n_rs_seq, swa_full=rng.random() < 0.3)
                api.llama_state_set_data(ctx, data)
        assert [api.llama_memory_seq_pos_max(memory, s) + 1 for s in range(3)] == list(map(len, held))


@pytest.mark.parametrize("n_rs_seq", [0, 3, 40])
def test_states_go_back_n_rs_seq_tokens_and_no_further(opened, truth, n_rs_seq):
    ctx, memory = opened("Hybrid", n_rs_seq=n_rs_seq)
    read(ctx, TRUNK[:98])
    read(ctx, TRUNK[98:100])
    assert (api.llama_n_rs_seq(ctx), api.llama_memory_seq_pos_min(memory, 0)) == (n_rs_seq, 99)
    assert not api.llama_memory_seq_rm(memory, 0, 99 - n_rs_seq, -1)
    assert api.llama_memory_seq_rm(memory, 0, 100 - n_rs_seq, -1)
    np.testing.assert_array_equal(engine.decode_all(ctx, TRUNK[100 - n_rs_seq : 101])[-1], truth("Hybrid", 0)[100])


def test_what_would_leave_a_sequence_without_its_state_changes_nothing(opened):
    ctx, memory = opened("Recurrent", n_seq_max=2)
    engine.decode_all(ctx, TRUNK[:5], 0)
    engine.decode_all(ctx, TEXTS[1][:9], 1)
    before = api.llama_state_get_data(ctx)
    assert not api.llama_memory_seq_rm(memory, -1, 3, 7)  # sequence 1 could, but 0 cannot
    with pytest.raises(ArgumentError, match="cannot go on after 4 tokens"):
        api.llama_memory_seq_cp(memory, 0, 1, 0, 4)
    assert api.llama_state_get_data(ctx) == before
    api.llama_memory_seq_cp(memory, 0, 1, -1, -1)
    np.testing.assert_array_equal(engine.decode_all(ctx, [7], 1), engine.decode_all(ctx, [7], 0))


def test_a_shift_keeps_the_state_and_leaves_a_sequence_that_shared_it(opened, truth):
    ctx, memory = opened("Recurrent", n_seq_max=2)
    read(ctx, TRUNK[:50])
    api.llama_memory_seq_cp(memory, 0, 1, -1, -1)
    assert api.llama_memory_seq_rm(memory, 0, 4, 24)
    api.llama_memory_seq_add(memory, 0, 24, -1, -20)
    assert api.llama_memory_seq_pos_max(memory, 0) == 29
    for sequence in (0, 1):
        np.testing.assert_array_equal(engine.decode_all(ctx, TRUNK[50:54], sequence), truth("Recurrent", 0)[50:54])


def test_a_sequence_whose_last_cells_were_shifted_away_is_refused(opened):
    ctx, memory = opened("Hybrid")
    read(ctx, TRUNK[:10])
    api.llama_memory_seq_add(memory, 0, 5, -1, -20)
    with pytest.raises(ArgumentError, match="cannot go on after 5 tokens"):
        read(ctx, [3])


def test_a_windowed_layer_keeps_only_its_window(opened):
    (ctx, memory), (full, full_memory) = opened("Windowed"), opened("Windowed", swa_full=True)
    for start in range(0, 1920, 64):
        for each in (ctx, full):
            read(each, forgetful.text(start, 64))
    assert core_context(ctx).cache.window_pool.n_touched <= 5
    assert 1920 - WINDOW - 3 * 64 < api.llama_memory_seq_pos_min(memory, 0) <= 1920 - WINDOW - 15
    assert api.llama_memory_seq_pos_min(full_memory, 0) == 0
    row_bytes = 2 * 2 * 16 * 2 + 4  # of keys and values, and the cell's index
    assert abs(api.llama_state_get_size(full) - api.llama_state_get_size(ctx) - (1920 - WINDOW) * row_bytes) < 10
    assert not api.llama_memory_seq_rm(memory, 0, 1000, -1)
    assert api.llama_memory_seq_rm(memory, 0, 1920 - 16, -1)
    assert api.llama_memory_seq_rm(full_memory, 0, 1000, -1)


def test_a_long_decode_that_fails_leaves_the_window(opened):
    ctx, memory = opened("Windowed")
    read(ctx, TRUNK[:140])
    assert api.llama_memory_seq_rm(memory, 0, 64 + WINDOW - 1, -1)  # only its last token sees the first page
    before = api.llama_state_get_data(ctx)
    fail_a_decode(ctx, [(TRUNK[at], at, [0], False) for at in range(64 + WINDOW - 1, LENGTH)])
    assert api.llama_state_get_data(ctx) == before


def test_windows_can_be_shifted_only_if_every_cell_is_kept(opened):
    ctx, memory = opened("Windowed")
    assert not api.llama_memory_can_shift(memory)
    with pytest.raises(UnsupportedError, match="swa_full"):
        api.llama_memory_seq_add(memory, 0, -1, -1, 1)
    assert api.llama_memory_can_shift(opened("Windowed", n_ctx=256)[1])
    exact = {"swa_full": True, "type_k": api.GGML_TYPE_F32, "type_v": api.GGML_TYPE_F32}
    ctx, memory = opened("TwoWindows", **exact)
    read(ctx, TRUNK[:200])
    assert api.llama_memory_seq_rm(memory, 0, 4, 41)  # beyond the reach of both layers
    api.llama_memory_seq_add(memory, 0, 41, -1, -37)
    expected = engine.decode_all(opened("TwoWindows", **exact)[0], TRUNK[:201])[-1:]
    assert engine.relative_error(engine.decode_all(ctx, TRUNK[200:201]), expected) < 0.02


def test_the_last_token_of_a_restored_window_can_be_read_again(opened, truth):
    (ctx, _), (other, memory) = opened("Windowed"), opened("Windowed")
    read(ctx, TRUNK[:400])
    api.llama_state_set_data(other, api.llama_state_get_data(ctx))
    assert not api.llama_memory_seq_rm(memory, 0, 398, -1)
    assert api.llama_memory_seq_rm(memory, 0, 399, -1)
    np.testing.assert_array_equal(engine.decode_all(other, TRUNK[399:400]), truth("Windowed", 0)[399:400])


@every_kind
def test_partial_state_takes_a_sequence_back(opened, truth, kind):
    ctx, memory = opened(kind)
    read(ctx, TRUNK[:150])
    data, has_rest = api.llama_state_seq_get_data_ext(ctx, 0, PARTIAL), 0 in KINDS[kind].layer_windows
    assert len(data) == api.llama_state_seq_get_size_ext(ctx, 0, PARTIAL)
    assert (len(data) < api.llama_state_seq_get_size(ctx, 0)) == has_rest
    for start in range(150, LENGTH, 30):
        read(ctx, TRUNK[start : start + 30])
    assert not api.llama_memory_seq_rm(memory, 0, 150, -1)
    api.llama_state_seq_set_data_ext(ctx, data, 0, PARTIAL)
    assert api.llama_memory_seq_rm(memory, 0, 150, -1)
    np.testing.assert_array_equal(engine.decode_all(ctx, TEXTS[3][150:160]), truth(kind, 3)[150:160])


@pytest.mark.parametrize("tokens", [TRUNK[:49], TEXTS[2][:49] + TRUNK[49:60]], ids=["shorter", "another text"])
def test_partial_state_needs_the_cells_that_it_was_saved_with(opened, tokens):
    (ctx, _), (other, _) = opened("Windowed"), opened("Windowed")
    read(ctx, TRUNK[:50])
    read(other, tokens)
    before = api.llama_state_get_data(other)
    with pytest.raises(StateError, match="is partial"):
        api.llama_state_seq_set_data_ext(other, api.llama_state_seq_get_data_ext(ctx, 0, PARTIAL), 0, PARTIAL)
    assert api.llama_state_get_data(other) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda header, _: header["sequences"][0].pop("snapshots"),
        lambda header, _: header["sequences"][0].update(snapshots=[[101, 0, 0]]),
        lambda header, _: header["sequences"][0].update(snapshots=[[0, 0, 0]]),
        lambda header, _: header["sequences"][0].update(snapshots=[[100, 1, 0]]),
        lambda header, _: header.update(partial=[]),
        lambda _, sections: sections.update({"1.state.conv": sections["1.state.conv"][1:]}),
        lambda _, sections: sections.update({"windowed": sections["windowed"][1:]}),
        lambda _, sections: sections["windowed"].put(3, 100),
    ],
)
def test_inconsistent_snapshots_and_windows_are_refused(opened, change):
    ctx, _ = opened("WindowedHybrid")
    read(ctx, TRUNK[:100])
    before = api.llama_state_get_data(ctx)
    with pytest.raises(StateError, match="is malformed"):
        api.llama_state_set_data(ctx, resealed(before, change))
    assert api.llama_state_get_data(ctx) == before


def test_clearing_overwrites_states_and_windows(opened):
    ctx, memory = opened("WindowedHybrid")
    read(ctx, TRUNK[:100])
    own = core_context(ctx).cache
    tensors = [*own.states.tensors.values(), *(part.tensor for part in own.keys + own.values)]
    assert all(tensor.storage.read().any() for tensor in tensors)
    api.llama_memory_clear(memory, True)
    assert not any(tensor.storage.read().any() for tensor in tensors)
