"""Whatever saved state holds, it is refused with the context unchanged, or it leaves a context that works."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import include_api as api
from tests.support import encoder_models, engine, forgetful
from tests.support.engine import decode_all
from tests.support.fuzzing import accepts, count, refusable
from tests.support.states import opened, sealed, sized
from tests.support.tiny import TOKENS

KINDS = ("plain", "t5", "Windowed", "Recurrent", "WindowedHybrid")
INTEGERS = st.integers(-1, 3) | st.integers(60, 90) | st.sampled_from([255, 256, 2**31 - 2, 2**31 - 1, -(2**31)])
ODD = st.sampled_from(
    [None, True, 0.5, float("nan"), 10**400, "", "sequence", "context", [], {}, [[]], [0], [[1, 0, 0]]]
)


@pytest.fixture(scope="module")
def prepared(tiny_path, tiny_model, tmp_path_factory):
    @cache
    def prepare(kind):
        """A context; its states by sequence and flags; and the logits of a fresh start."""
        if kind == "t5":
            model = engine.load(encoder_models.gguf(tmp_path_factory.mktemp("t5"), "flan-t5", "Q8_0"))
        else:
            model = tiny_model if kind == "plain" else forgetful.load(tiny_path, kind)
        ctx = engine.context(model, n_ctx=300, n_ubatch=64, n_seq_max=3, **forgetful.ONE_THREAD)
        logits = afresh(ctx)
        decode_all(ctx, TOKENS[1:66])
        api.llama_memory_seq_cp(api.llama_get_memory(ctx), 0, 1, -1, -1)
        decode_all(ctx, TOKENS[:1], 1)
        return ctx, {(s, f): api.llama_state_seq_get_data_ext(ctx, s, f) for s in (-1, 1) for f in (0, 1)}, logits

    return prepare


def afresh(ctx):
    api.llama_memory_clear(api.llama_get_memory(ctx), False)
    if api.llama_model_has_encoder(api.llama_get_model(ctx)):
        api.llama_encode(ctx, api.llama_batch_get_one(TOKENS[:5]))
    return decode_all(ctx, TOKENS[:1])


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def damage_header(draw, header):
    top = draw(st.just("sequences") | st.sampled_from(sorted(header)))
    owner, key = draw(st.sampled_from([*places_in(header.get(top)), (header, top)]))
    match draw(st.sampled_from(["number", "number", "odd", "remove", "repeat"])):
        case "number":
            owner[key] = draw(INTEGERS)
        case "odd":
            owner[key] = draw(ODD.map(deepcopy))
        case "remove" if isinstance(owner, list) or key in owner:
            del owner[key]
        case "repeat" if isinstance(owner, list):
            owner.append(deepcopy(owner[key]))


def damage_section(draw, sections):
    name = draw(st.sampled_from(sorted(sections)))
    values = sections[name]
    match draw(st.sampled_from(["number", "number", "cut", "repeat", "remove"])):
        case "number" if values.size:
            values[draw(st.just(-1) | st.integers(0, values.size - 1))] = draw(INTEGERS)
        case "cut":
            sections[name] = values[: draw(st.sampled_from([0, -1, -64]))]
        case "repeat":
            sections[name] = np.tile(values, 2)
        case "remove":
            del sections[name]


def damaged(draw, state):
    header, sections = opened(state)
    for _ in range(draw(st.integers(0, 2))):
        damage_section(draw, sections)
    header = sized(header, sections)
    for _ in range(draw(st.integers(0, 2))):
        damage_header(draw, header)
    state = sealed(header, sections)
    if draw(st.integers(0, 9)) == 9:
        at = draw(st.integers(0, 30) | st.integers(0, len(state)))
        state = state[:at] + draw(st.binary(max_size=4)) + state[at + draw(st.sampled_from([1, 4, len(state)])) :]
    return state


@accepts(0.05)
@settings(max_examples=80)
@given(st.sampled_from(KINDS), st.sampled_from([-1, 1]), st.integers(0, 1), st.booleans(), st.data())
def test_damaged_state_is_refused_or_harmless(prepared, tmp_path_factory, kind, sequence, flags, as_file, data):
    ctx, states, logits = prepared(kind)
    api.llama_state_set_data(ctx, states[-1, 0])
    state, path = damaged(data.draw, states[sequence, flags]), tmp_path_factory.getbasetemp() / "damaged-state"
    try:
        if as_file:
            path.write_bytes(state)
            api.llama_state_seq_load_file(ctx, path, sequence)
        else:
            api.llama_state_seq_set_data(ctx, state, sequence)
    except (api.StateError, api.ContextFullError):
        count(False)
        assert api.llama_state_get_data(ctx) == states[-1, 0]
        return
    count(True)
    api.llama_state_set_data(ctx, api.llama_state_get_data(ctx))
    for member in range(3):
        # Its last position, its window or its numbers may be bad.
        with refusable((api.ArgumentError, api.ComputeError), "next tokens"):
            assert np.isfinite(decode_all(ctx, TOKENS[:1], member)).all()
    np.testing.assert_array_equal(afresh(ctx), logits)
