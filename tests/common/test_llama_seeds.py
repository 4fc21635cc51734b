"""Which of a Llama's replies repeat, and which are random."""

import pickle

import pytest

from pyllama import Llama
from tests.support import tiny

FREE = {"logit_bias": dict.fromkeys(range(len(tiny.CONTROL)), -100), "max_tokens": 24, "temperature": 2.0}
CHAT = [{"role": "user", "content": "a"}]


def text(llm, **options):
    return llm([5], **FREE, **options)["choices"][0]["text"]


def generated(llm):
    return tuple(token for _, token in zip(range(24), llm.generate([5], temp=2.0), strict=False))


def restored(llm):
    other = Llama(llm.model_path)
    other.load_state(llm.save_state())
    return text(other)


@pytest.mark.parametrize(
    "seeded",
    [
        lambda llm: text(llm, seed=1),
        lambda llm: llm.create_chat_completion(CHAT, seed=1, max_tokens=1),
        lambda llm: llm.create_completions(["a", "b"], seed=1, max_tokens=1),
    ],
)
@pytest.mark.parametrize("unseeded", [text, generated, restored, lambda llm: text(pickle.loads(pickle.dumps(llm)))])
def test_a_calls_seed_is_for_that_call_alone(tiny_path, seeded, unseeded):
    def after_it():
        seeded(llm := Llama(tiny_path))
        return unseeded(llm)

    assert after_it() != after_it()


def test_an_objects_series_goes_on_past_calls_with_seeds_and_states_without(tiny_path):
    plain, disturbed = Llama(tiny_path, seed=7), Llama(tiny_path, seed=7)
    assert text(plain) == text(disturbed)
    assert text(disturbed, seed=1) == text(Llama(tiny_path), seed=1)
    assert text(disturbed, seed=-1) != text(disturbed, seed=-1)
    disturbed.load_state(Llama(tiny_path).save_state())
    assert text(plain) == text(disturbed)


def test_a_copy_and_a_state_go_on_from_the_seed_that_is_set(tiny_path):
    llm = Llama(tiny_path, seed=7)
    llm.set_seed(3)
    text(llm)
    assert text(pickle.loads(pickle.dumps(llm))) == restored(llm) == text(llm)
    llm.set_seed(None)
    assert len({text(pickle.loads(pickle.dumps(llm))) for _ in range(2)}) == 2
