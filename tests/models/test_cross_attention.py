"""Llama 3.2 Vision, whose images are read by cross-attention."""

from functools import partial

import numpy as np
import pytest

import include_api as api
from pyllama import Llama
from pyllama.api.context import core_context
from pyllama.core.running.context import Outcome
from pyllama.core.vision.decoding import decode_chunk
from pyllama.core.vision.projector import TokenLimits
from pyllama.errors import ArgumentError, UnsupportedError
from tests.support import commands, cross_attention, engine, mtmd, projectors, tiny
from tests.support.architectures import EXACT
from tests.support.cross_attention import COLUMNS, LARGE, ONE, PROMPTS, RECORDING, SMALL, THREE, TWO, WIDE
from tests.support.fake_device import FakeDevice
from tests.support.image_chats import user
from tests.support.image_prompts import n_positions, read
from tests.support.server import serving

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}{{ '<|image|>' }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}assistant:"
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    model, projector = projectors.files(tmp_path_factory.mktemp("mllama"), "mllama")
    return engine.rewrite(model, model.with_name("chat.gguf"), {"tokenizer.chat_template": TEMPLATE}), projector


@pytest.fixture(scope="module")
def model(files):
    return engine.load(files[0])


@pytest.fixture(scope="module")
def encoded(files):
    return partial(cross_attention.encoded, projectors.load(*files))


def context(model, **params):
    return engine.context(model, **EXACT | {"n_ctx": 1024} | params)


@pytest.mark.parametrize("name", PROMPTS)
def test_logits_are_transformers_whatever_the_batch_or_device(files, model, encoded, name):
    logits = read(context(model), prompt := encoded(PROMPTS[name]))
    with np.load(RECORDING) as recorded:
        assert engine.relative_error(logits[:, :COLUMNS], recorded[name]) < 1e-3
    np.testing.assert_array_equal(read(context(model, n_batch=9, n_ubatch=3), prompt), logits)
    divided = engine.load(files[0], devices=[FakeDevice("A"), FakeDevice("B")])
    np.testing.assert_array_equal(read(context(divided), prompt), logits)


@pytest.mark.parametrize("types", [{}, {"type_k": api.GGML_TYPE_F16, "type_v": api.GGML_TYPE_F16}], ids=["f32", "f16"])
@pytest.mark.parametrize("count", [1, 20])
def test_sequences_of_one_batch_each_see_their_own_images_or_none(model, encoded, types, count):
    prompts = [encoded(prompt) for prompt in ([ONE, LARGE], [tiny.TOKENS[:90]], [SMALL, WIDE, TWO])]
    ctx, text = context(model, n_seq_max=3, **types), tiny.TOKENS[40 : 40 + count]
    for sequence, prompt in enumerate(prompts):
        read(ctx, prompt, sequence=sequence)
    mixed = [(token, n_positions(prompts[one]) + at, [one], True) for at, token in enumerate(text) for one in range(3)]
    assert api.llama_decode(ctx, engine.batch_of(mixed)) == 0
    for sequence, prompt in enumerate(prompts):
        alone = read(context(model, **types), [*prompt, text])[-count:]
        np.testing.assert_array_equal(api.llama_get_logits(ctx)[sequence::3], alone)


def test_copies_saved_state_and_shorter_sequences_keep_their_images(model, encoded):
    prompt, ctx, other = encoded(PROMPTS["text first"]), context(model, n_seq_max=2), context(model)
    memory, start = api.llama_get_memory(ctx), n_positions(prompt[:2])
    expected = read(ctx, prompt)[start:]
    api.llama_memory_seq_cp(memory, 0, 1, -1, start)
    api.llama_state_seq_set_data(other, api.llama_state_seq_get_data(ctx, 1), 0)
    assert api.llama_memory_seq_rm(memory, 0, start, -1)
    for where, sequence in ((ctx, 0), (ctx, 1), (other, 0)):
        np.testing.assert_array_equal(read(where, prompt[2:], start, sequence), expected)


def test_saved_state_holds_nothing_of_what_its_pages_had_before(model, encoded):
    used, fresh, prompt = context(model), context(model), encoded([LARGE, ONE])
    read(used, encoded([tiny.TOKENS[:100], WIDE]))
    api.llama_memory_clear(api.llama_get_memory(used), False)
    for ctx in (used, fresh):
        read(ctx, prompt)
    assert api.llama_state_seq_get_data(used, 0) == api.llama_state_seq_get_data(fresh, 0)


def test_an_image_can_be_shifted_but_tokens_cannot_share_a_position(model, encoded):
    prompt, ctx = encoded(PROMPTS["text first"]), context(model, n_seq_max=2)
    memory, start = api.llama_get_memory(ctx), n_positions(prompt[:2])
    read(ctx, prompt[:2], 50)
    api.llama_memory_seq_add(memory, 0, -1, -1, -50)
    read(ctx, [THREE], sequence=1)
    for change in (
        lambda: api.llama_memory_seq_div(memory, 0, -1, -1, 2),
        lambda: api.llama_memory_seq_add(memory, 0, 3, -1, -1),
        lambda: api.llama_memory_seq_cp(memory, 1, 0, -1, -1),
    ):
        with pytest.raises(ArgumentError, match="two tokens would have position"):
            change()
    assert engine.relative_error(read(ctx, prompt[2:], start), read(context(model), prompt)[start:]) < 1e-4


def test_an_aborted_image_leaves_no_patch(model, encoded):
    ctx, [image] = context(model, n_ubatch=16), encoded([LARGE])
    core = core_context(ctx)
    core.should_abort = iter([False] * 5 + [True]).__next__
    assert decode_chunk(core, *image, 0, 0) == Outcome.ABORTED
    assert core.cache.pages.length(0) == 0


def test_other_models_and_embeddings_are_refused(model, encoded, tmp_path):
    with pytest.raises(ArgumentError, match="cross-attention layers, which llama lacks"):
        read(context(engine.load(engine.tiny_gguf(tmp_path, sizes={"hidden_size": 64}))), encoded([SMALL]))
    with pytest.raises(UnsupportedError, match="no embeddings for an image"):
        read(context(model, embeddings=True), encoded([SMALL]))


@pytest.mark.parametrize(("most", "tokens"), [(None, 149), (148, 75), (10, 38)])
def test_a_limit_on_tokens_takes_fewer_tiles(files, most, tokens):
    [chunk] = projectors.load(*files).projector.parts(LARGE, TokenLimits(None, most))
    assert (chunk.n_tokens, chunk.n_positions) == (tokens, 1)


def test_the_flat_api_gives_an_image_one_position(files, model):
    eye, ctx, marker = mtmd.projector(files[1], model), context(model), api.mtmd_default_marker()
    chunks = mtmd.tokenized(eye, marker * 2, [SMALL, WIDE], add_special=False)
    assert mtmd.described(mtmd.listed(chunks)[0]) == [(5, 5, 5, 5)] * 38
    assert api.mtmd_helper_eval_chunks(eye, ctx, chunks, 0, 0, 16, True) == (0, 2)


def test_llama_the_server_and_llama_cli_give_one_answer_and_reuse_an_image(files, tmp_path):
    def answer(llm, chat):
        return llm.create_chat_completion(chat, temperature=0, max_tokens=10)["choices"][0]["message"]["content"]

    llm, first = Llama(files[0], mmproj_path=files[1]), [user(LARGE, "Hi")]
    reply = answer(llm, first)
    assert reply != answer(llm, [user(WIDE, "Hi")])
    LARGE.save(path := tmp_path / "image.png")
    flags = "-m", files[0], "--mmproj", files[1]
    done = commands.run("llama-cli", *flags, "--image", path, "-p", "Hi", "--temp", "0", "-n", "10")
    assert done.stdout.decode().strip() == reply.strip()
    second = [*first, {"role": "assistant", "content": "So"}, user("And", SMALL, "this?")]
    with serving(*flags) as server:
        create = server.openai().chat.completions.create
        replies = [create(model="any", messages=chat, max_tokens=10, temperature=0) for chat in (first, second)]
    assert [one.choices[0].message.content for one in replies] == [reply, answer(llm, second)]
    assert replies[1].usage.prompt_tokens_details.cached_tokens > 149
