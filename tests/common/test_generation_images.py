"""Prompts with images, in the generation loop."""

from itertools import product

import numpy as np
import pytest

from pyllama.api.context import core_context
from pyllama.api.model import core_model
from pyllama.common.generation import Engine, GenerationParams, Speculation, ngram_lookup
from pyllama.common.generation.prompt import cut_before, prompt_of, text_only
from pyllama.common.generation.speculative.cost_model import CostModel
from pyllama.common.prompts import prompt_with_images
from pyllama.core.vision.chunk import ImageChunk
from pyllama.errors import ArgumentError, ContextFullError, UnsupportedError
from pyllama.runtime.projector import open_projector
from tests.support import engine, image_chats, projectors

TEXT = list(range(20, 30))


def load(folder, name):
    path, projector = projectors.files(folder, name)
    model = engine.load(path)
    return model, open_projector(projector, core_model(model))


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return load(tmp_path_factory.mktemp("vision"), "idefics3")


@pytest.fixture
def vision(loaded):
    loaded[1].n_encoded = 0
    return loaded[1]


@pytest.fixture
def make(loaded, vision):
    def make(speculation=None, **params):
        return Engine(
            core_context(engine.context(loaded[0], **{"n_ctx": 256, "n_seq_max": 3} | params)),
            speculation,
            vision=vision,
        )

    return make


@pytest.fixture
def forgetful(monkeypatch):
    """Only the cache's cells can then save an encoding."""
    monkeypatch.setattr("pyllama.common.generation.image_cache.MAX_BYTES", 0)


def chunk(seed, tiles=2):
    """Of 4 tokens a tile."""
    return ImageChunk(tuple(np.random.default_rng(seed).integers(0, 256, (tiles, 32, 32, 3), np.uint8)), (2 * tiles, 2))


def request(parts, count=4, n_keep=None, **more):
    return prompt_of(parts), GenerationParams(max_tokens=count, n_keep=n_keep, **more)


def generate(loop, parts, count=4, **more):
    return loop.run([request(parts, count, **more)])[0]


def logits_after(loop, parts):
    found, last = [], len(prompt_of(parts)) - 1
    reply = generate(loop, parts, 0, on_logits=lambda _, row: found.append(row.copy()), logits_from=last)
    return found[0], reply.cached_tokens


@pytest.mark.parametrize("name", projectors.CASES)
def test_every_projectors_images_are_read_as_a_plain_loop_reads_them(name, tmp_path):
    model, vision = load(tmp_path, name)
    one = next(part for part in vision.parts(projectors.image(64, 40)) if isinstance(part, ImageChunk))
    loop = Engine(core_context(engine.context(model, n_ctx=1024, n_seq_max=2, n_ubatch=8)), vision=vision)
    for parts in ([5, one, 6, one, *TEXT, *TEXT], [5, one, 7], [5, one, 7, one], [one]):
        assert engine.relative_error(logits_after(loop, parts)[0], image_chats.last_logits(model, vision, parts)) < 1e-3


def test_a_cached_image_is_neither_encoded_nor_read_again(make, vision, forgetful):
    loop, parts = make(), [*TEXT, chunk(1), chunk(2), 7]
    first = generate(loop, parts)
    again = generate(loop, [*TEXT, chunk(1), chunk(2), 7], slot=2)
    assert (again.tokens, again.cached_tokens) == (first.tokens, 26)
    assert generate(loop, [*parts, *first.tokens, 9, chunk(3), 9]).cached_tokens == 26 + len(first.tokens)
    assert vision.n_encoded == 3


def test_another_image_of_the_same_size_never_matches(make, vision):
    loop, one, other = make(), chunk(1), chunk(1)
    other.tiles[1][-1, -1, -1] ^= 128
    first, _ = logits_after(loop, [*TEXT, one, 7])
    second, cached = logits_after(loop, [*TEXT, other, 7])
    assert (cached, vision.n_encoded) == (10, 2)
    assert not np.array_equal(first, second)


def test_an_image_that_ends_the_prompt_or_follows_other_text_is_read_whole_but_not_encoded_again(make, vision):
    loop = make()
    first, again = generate(loop, [*TEXT, chunk(1)]), generate(loop, [*TEXT, chunk(1)])
    assert (again.tokens, again.cached_tokens) == (first.tokens, 10)
    generate(loop, [9, chunk(1), 9])
    assert vision.n_encoded == 1
    generate(loop, [9, chunk(1), 9], reuses_cache=False)
    assert vision.n_encoded == 2


def test_requests_that_come_together_share_an_image(make, vision, forgetful):
    replies = make().run([request([5, chunk(1, 20), token]) for token in (7, 8, 9)])
    assert ([reply.cached_tokens for reply in replies], vision.n_encoded) == ([0, 81, 81], 1)


def test_a_job_that_makes_way_gives_the_same_reply_and_encodes_once(make, vision):
    prompts = [[5, chunk(1), 7], [6, chunk(2), 7]]
    loop = make(n_ctx=64)
    preempted, preempt = [], loop.scheduler.preempt
    loop.scheduler.preempt = lambda job: (preempted.append(job), preempt(job))
    replies = loop.run([request(parts, loop.max_seq_len - 12) for parts in prompts])
    assert preempted
    assert vision.n_encoded == 2
    assert [reply.tokens for reply in replies] == [
        generate(make(), parts, loop.max_seq_len - 12).tokens for parts in prompts
    ]


def test_a_step_encodes_one_chunk_while_replies_go_on_and_a_cancelled_job_stops(make, vision):
    loop, shown = make(), []
    text = loop.job(*request(TEXT, 20))
    first = loop.job(*request([*map(chunk, range(5)), 7], on_image=lambda *counts: shown.append(counts)))
    second = loop.job(*request([*map(chunk, range(5, 10)), 7]))
    loop.submit(text, first, second)
    for step in range(1, 5):
        loop.step()
        assert (vision.n_encoded, len(text.reply.tokens)) == (step, step)
    first.cancel()
    second.cancel()
    loop.step()
    assert (first.reply.finish_reason, vision.n_encoded, len(text.reply.tokens)) == ("cancelled", 4, 5)
    assert shown[:2] == [(0, 5), (1, 5)]


@pytest.mark.parametrize(("n_keep", "tiles"), list(product((0, 4), (2, 9))))
def test_a_shift_cuts_no_chunk(make, n_keep, tiles):
    loop = make(n_ctx=64)
    parts = [5, chunk(1, tiles), chunk(2, 5), 7]
    job = loop.job(*request(parts, loop.max_seq_len, n_keep))
    loop.submit(job)
    while not job.reply.was_shifted:
        assert loop.step()
    assert loop.slots.all[0].tokens == job.tokens[:-1]
    loop.job(job.tokens, GenerationParams())  # which refuses a part of a chunk


def test_a_slot_is_never_truncated_inside_a_chunk(make):
    loop = make()
    generate(loop, [*TEXT, chunk(1), 7])
    loop.slots.truncate(slot := loop.slots.all[0], 15)
    assert slot.tokens == TEXT
    assert [cut_before(prompt_of([1, chunk(1), chunk(1)]), at) for at in (0, 1, 8, 9, 16, 17)] == [0, 1, 1, 9, 9, 17]


@pytest.mark.parametrize("source", ["lookup", "draft"])
def test_draft_tokens_come_from_the_text_and_change_nothing(make, loaded, monkeypatch, source):
    monkeypatch.setattr(CostModel, "of", lambda _, size: 1.0)  # so that drafting always pays
    monkeypatch.setattr("pyllama.common.generation.speculative.speculation.Speculator._more_pays", lambda *_: True)
    parts = [*TEXT, chunk(1), *range(280)]
    options = (
        {"lookup": ngram_lookup}
        if source == "lookup"
        else {"draft": core_context(engine.context(loaded[0], n_ctx=1024))}
    )
    expected = generate(make(n_ctx=1024), parts, 12).tokens
    parts = [parts[-1], *expected, *parts] if source == "lookup" else parts
    reply = generate(make(Speculation(3, **options), n_ctx=1024, n_seq_max=1), parts, 60)
    assert reply.drafted
    assert reply.tokens == generate(make(n_ctx=1024), parts, 60).tokens


def test_stop_rules_see_only_text(make):
    loop, prompt, seen = make(), prompt_of([5, chunk(1), 7]), []
    [reply] = loop.run(
        [(prompt, GenerationParams(max_tokens=1, stop_rule=lambda tokens, _: seen.append(tokens), logprobs=2))]
    )
    assert seen == [[5, 7, *reply.tokens]]
    assert len(reply.logprobs[0].top) == 2


def test_what_cannot_be_done_is_refused_before_anything_is_encoded(make, loaded, vision):
    loop, prompt = make(), prompt_of([5, chunk(1), 7])
    with pytest.raises(ContextFullError, match="the prompt has 281 tokens, but the context holds 256"):
        generate(loop, [5, chunk(1, 70)])
    with pytest.raises(UnsupportedError, match="probabilities of each token is not supported"):
        generate(loop, [5, chunk(1), 7], prompt_logprobs=True)
    with pytest.raises(UnsupportedError, match="saving the cache is not supported"):
        loop.export(prompt, print)
    with pytest.raises(ArgumentError, match="only a part of the image"):
        loop.job(prompt[:4], GenerationParams())
    with pytest.raises(ArgumentError, match="only a part of the image"):
        loop.job(prompt[2:], GenerationParams())
    with pytest.raises(ArgumentError, match="no vision projector"):
        generate(Engine(core_context(engine.context(loaded[0]))), [5, chunk(1)])
    assert vision.n_encoded == 0


def test_a_raw_prompt_has_its_images_at_the_markers_or_else_first(make):
    vocab, one = make().vocab, chunk(1)
    before, after = (vocab.tokenize(text, False, True) for text in ("a<global-img>", " b"))
    opening = [vocab.bos] * vocab.add_bos
    placed = prompt_with_images(vocab, "a<__media__>b", [["<global-img>", one, " "]])
    assert placed == prompt_of([*opening, *before, one, *after])
    assert prompt_with_images(vocab, " b", [[one]]) == prompt_of([*opening, one, *after])
    assert text_only(placed) == [*opening, *before, *after]
    with pytest.raises(ArgumentError, match="1 times, but the number of images is 2"):
        prompt_with_images(vocab, "<__media__>", [[one], [one]])


def test_an_encoded_image_serves_only_its_owner(make, vision):
    loop, counts = make(), []
    for owner, text in (("a", TEXT), ("a", TEXT[::-1]), ("b", TEXT)):
        loop.run([request([*text, chunk(1), 5], owner=owner)])
        counts.append(vision.n_encoded)
    assert counts == [1, 1, 2]
