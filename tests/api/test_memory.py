import itertools
import random

import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from tests.support import engine, one_layer
from tests.support.engine import context, decode_all, relative_error
from tests.support.tiny import TOKENS

N_CTX, N_SEQUENCES = 260, 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return engine.load(one_layer.gguf(tmp_path_factory.mktemp("one")))


def span_of(memory, sequence):
    return api.llama_memory_seq_pos_min(memory, sequence), api.llama_memory_seq_pos_max(memory, sequence)


class Mirror:
    """Does each thing to a context, and to sorted lists of (position, serial, token)."""

    def __init__(self, model, rng, **params):
        self.rng, self.serials = rng, itertools.count()
        self.new_context = lambda: context(model, n_ctx=N_CTX, n_seq_max=N_SEQUENCES, n_ubatch=48, **params)
        self.ctx, self.cells = self.new_context(), [[] for _ in range(N_SEQUENCES)]
        self.errors = []

    @property
    def memory(self):
        return api.llama_get_memory(self.ctx)

    def used(self, but=None):
        return len(set().union(*(cells for at, cells in enumerate(self.cells) if at != but)))

    def pick(self, sequence):
        """Bounds, and the sequence's cells within them and outside."""
        own = self.cells[sequence]
        p0, p1 = (self.rng.choice([-1, *(cell[0] for cell in own[:: self.rng.choice([7, 64])])]) for _ in range(2))
        inside = [cell for cell in own if cell[0] >= p0 and (p1 < 0 or cell[0] < p1)]
        return (p0, p1), inside, sorted(set(own) - set(inside))

    def decode(self, sequence, count=None):
        own, tokens = self.cells[sequence], self.rng.choices(TOKENS, k=count or self.rng.randint(1, 90))
        start = own[-1][0] + 1 if own else 0
        batch = engine.batch_of((token, start + at, [sequence], True) for at, token in enumerate(tokens))
        fits = self.used() + len(tokens) <= N_CTX
        assert api.llama_decode(self.ctx, batch) == (0 if fits else 1)
        if fits:
            own += [(start + at, next(self.serials), token) for at, token in enumerate(tokens)]
            positions, _, tokens = zip(*own, strict=True)
            logits = api.llama_get_logits_ith(self.ctx, -1)
            self.errors.append(relative_error(logits, one_layer.last_logits(tokens, positions)))

    def remove(self, sequence):
        bounds, _, self.cells[sequence] = self.pick(sequence)
        assert api.llama_memory_seq_rm(self.memory, sequence, *bounds)

    def copy(self, sequence):
        (bounds, inside, _), other = self.pick(sequence), self.rng.randrange(N_SEQUENCES)
        api.llama_memory_seq_cp(self.memory, sequence, other, *bounds)
        self.cells[other] = sorted({*self.cells[other], *inside})

    def keep(self, sequence):
        api.llama_memory_seq_keep(self.memory, sequence)
        self.cells = [cells if at == sequence else [] for at, cells in enumerate(self.cells)]

    def move(self, sequence):
        bounds, inside, outside = self.pick(sequence)
        delta, divisor = self.rng.choice([(self.rng.randint(-70, 70), 1), (0, self.rng.randint(1, 4))])
        api.llama_memory_seq_add(self.memory, sequence, *bounds, delta)
        api.llama_memory_seq_div(self.memory, sequence, *bounds, divisor)
        for position, serial, token in inside:
            moved = (position + delta) // divisor
            outside.append((moved, serial if moved == position else next(self.serials), token))
        self.cells[sequence] = sorted(cell for cell in outside if cell[0] >= 0)

    def restore_all(self, _):
        state, self.ctx = api.llama_state_get_data(self.ctx), self.rng.choice([self.ctx, self.new_context()])
        assert api.llama_state_set_data(self.ctx, state) == len(state) == api.llama_state_get_size(self.ctx)
        assert api.llama_state_get_data(self.ctx) == state

    def restore_one(self, sequence):
        state, other = api.llama_state_seq_get_data(self.ctx, sequence), self.rng.randrange(N_SEQUENCES)
        if min(len(self.cells[sequence]), N_CTX) > max(N_CTX - self.used(but=other), 0):
            with pytest.raises(api.ContextFullError):
                api.llama_state_seq_set_data(self.ctx, state, other)
        else:
            assert api.llama_state_seq_set_data(self.ctx, state, other) == len(state)
            self.cells[other] = [(position, next(self.serials), token) for position, _, token in self.cells[sequence]]


@pytest.mark.parametrize("seed", range(12))
def test_random_operations_match_a_simple_model_of_the_cache(model, seed):
    rng = random.Random(seed)
    mirror = Mirror(model, rng)
    weights = {"decode": 8, "remove": 3, "copy": 4, "keep": 1, "move": 5, "restore_all": 1, "restore_one": 1}
    for name in rng.choices(list(weights), list(weights.values()), k=80):
        getattr(mirror, name)(rng.randrange(N_SEQUENCES))
        mirror.decode(rng.randrange(N_SEQUENCES), 1)
        for sequence, cells in enumerate(mirror.cells):
            assert span_of(mirror.memory, sequence) == ((cells[0][0], cells[-1][0]) if cells else (-1, -1))
    assert len(mirror.errors) > 20
    assert max(mirror.errors) < 2e-3


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, {}) for name in ("llama", "llama-linear", "llama-llama3", "llama-yarn", "llama-yarn-magnitude")),
        ("llama", {"rope_freq_base": 90.0, "rope_freq_scale": 0.5}),
    ],
)
def test_a_shifted_sequence_equals_one_decoded_afresh(tmp_path, name, params):
    model = engine.load(one_layer.gguf(tmp_path, name))
    shifted, fresh = context(model, **params), context(model, **params)
    memory = api.llama_get_memory(shifted)
    assert api.llama_memory_can_shift(memory)
    decode_all(shifted, TOKENS[:290])
    api.llama_memory_seq_rm(memory, 0, 5, 15)
    api.llama_memory_seq_add(memory, 0, 15, -1, -10)
    expected = decode_all(fresh, TOKENS[:5] + TOKENS[15:])[-10:]
    assert relative_error(decode_all(shifted, TOKENS[290:]), expected) < 1e-3


def test_a_shift_leaves_a_sharing_sequence_alone(tiny_model):
    ctx = context(tiny_model, n_seq_max=2)
    memory = api.llama_get_memory(ctx)
    decode_all(ctx, TOKENS[:100])
    api.llama_memory_seq_cp(memory, 0, 1, -1, -1)
    api.llama_memory_seq_add(memory, 0, 70, -1, np.int32(9))
    api.llama_memory_seq_div(memory, 0, 10, 20, 3)
    assert (span_of(memory, 0), span_of(memory, 1)) == ((0, 108), (0, 99))
    assert [core_context(ctx).cache.pages.unmoved_length(sequence) for sequence in (0, 1)] == [4, 100]
    alone = decode_all(context(tiny_model), TOKENS[:101])[100:]
    np.testing.assert_array_equal(decode_all(ctx, TOKENS[100:101], 1), alone)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (api.llama_memory_seq_add, (1, 0, -1, 1), "no sequence 1"),
        (api.llama_memory_seq_add, (-1, 0, -1, 1), "no sequence -1"),
        (api.llama_memory_seq_add, (0, 0, -1, 1.5), "integers"),
        (api.llama_memory_seq_add, (0, 0, -1, np.int32(2**31 - 5)), "position 4 would become"),
        (api.llama_memory_seq_div, (0, 0, -1, 0), "d is 0"),
        (api.llama_memory_seq_div, (0, 0, -1, -2), "d is -2"),
    ],
)
def test_a_bad_shift_changes_nothing(tiny_model, function, arguments, message):
    ctx = context(tiny_model)
    decode_all(ctx, TOKENS[:9])
    before = api.llama_state_get_data(ctx)
    with pytest.raises(api.ArgumentError, match=message):
        function(api.llama_get_memory(ctx), *arguments)
    assert api.llama_state_get_data(ctx) == before


def test_an_interrupted_shift_changes_nothing(tiny_model, monkeypatch):
    ctx = context(tiny_model)
    decode_all(ctx, TOKENS[:99])
    before = api.llama_state_get_data(ctx)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(core_context(ctx).cache.keys[1], "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        api.llama_memory_seq_add(api.llama_get_memory(ctx), 0, 0, -1, 7)
    assert api.llama_state_get_data(ctx) == before


def test_learned_positions_cannot_shift(tmp_path):
    memory = api.llama_get_memory(context(engine.load(engine.tiny_gguf(tmp_path, "gpt2")), n_ctx=64))
    assert not api.llama_memory_can_shift(memory)
    for function in (api.llama_memory_seq_add, api.llama_memory_seq_div):
        with pytest.raises(api.UnsupportedError, match="gpt2 model cannot be shifted"):
            function(memory, 0, 0, -1, 2)
