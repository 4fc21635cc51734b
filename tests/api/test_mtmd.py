from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

import include_api as api
from pyllama.api.model import core_model
from pyllama.common.generation.prompt import MARKER, MediaStart
from pyllama.common.prompts import prompt_with_images
from pyllama.errors import ArgumentError, HandleError, ModelFileError, UnsupportedError
from tests.support import commands, engine, image_chats, mtmd, projectors

WIDE, TALL = projectors.image(131, 60), projectors.image(60, 131)
TEXT = "Is <__media__> like\n<__media__>\nor not?"


class Loaded(NamedTuple):
    files: tuple
    model: api.llama_model
    ctx: api.mtmd_context


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def loaded(name):
        files = projectors.files(tmp_path_factory.mktemp(name), name)
        return Loaded(files, model := engine.load(files[0]), mtmd.projector(files[1], model))

    return loaded


@pytest.fixture
def smol(load):
    return load("idefics3")


def images_of(chunks):
    return [one for one in mtmd.listed(chunks) if api.mtmd_input_chunk_get_type(one) == api.MTMD_INPUT_CHUNK_TYPE_IMAGE]


def evaluated(loaded, chunks, n_batch=512):
    lctx = engine.context(loaded.model, n_ctx=2048)
    result = api.mtmd_helper_eval_chunks(loaded.ctx, lctx, chunks, 0, 0, n_batch, True)
    assert result == (0, api.mtmd_helper_get_n_pos(chunks))
    return api.llama_get_logits_ith(lctx, -1)


def last_position(lctx):
    return api.llama_memory_seq_pos_max(api.llama_get_memory(lctx), 0)


@pytest.mark.parametrize("name", projectors.CASES)
def test_embeddings_are_transformers_and_logits_are_those_of_a_plain_loop(load, name):
    loaded, image = load(name), projectors.image(*projectors.CASES[name].size)
    chunks, rows = mtmd.tokenized(loaded.ctx, text := f"Is\n{MARKER}\nso?", [image]), []
    for chunk in images_of(chunks):
        assert api.mtmd_encode_chunk(loaded.ctx, chunk) == 0
        rows.append(api.mtmd_get_output_embd(loaded.ctx))
    assert engine.relative_error(np.concatenate(rows), projectors.recorded(name)[1]) < projectors.CASES[name].limit
    vision = projectors.load(*loaded.files)
    assert (
        api.mtmd_decode_use_non_causal(loaded.ctx, chunk)
        == api.mtmd_decode_use_non_causal(loaded.ctx, None)
        == (name in ("gemma3", "gemma4", "gemma4-unified"))
    )
    cells = prompt_with_images(core_model(loaded.model).vocab, text, [vision.parts(image)])
    assert api.mtmd_helper_get_n_tokens(chunks) == len(cells)
    parts = [getattr(cell, "chunk", cell) for cell in cells if isinstance(cell, int | MediaStart)]
    np.testing.assert_array_equal(evaluated(loaded, chunks, 3), image_chats.last_logits(loaded.model, vision, parts))


@pytest.mark.parametrize("name", ["idefics3", "qwen3vl"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_chunks_can_be_decoded_one_by_one(load, name, by_hand):
    _, model, ctx = loaded = load(name)
    chunks, lctx, n_past = mtmd.tokenized(ctx, TEXT, [WIDE, TALL]), engine.context(model, n_seq_max=2), 0
    assert (api.mtmd_decode_use_mrope(ctx), api.mtmd_decode_use_non_causal(ctx, None)) == (name == "qwen3vl", False)
    for chunk in mtmd.listed(chunks):
        following = n_past + api.mtmd_input_chunk_get_n_pos(chunk)
        if not (image := api.mtmd_input_chunk_get_tokens_image(chunk)):
            assert api.mtmd_helper_eval_chunk_single(ctx, lctx, chunk, n_past, 1, 10**6, True) == (0, following)
        elif by_hand:
            api.mtmd_encode(ctx, image)
            places, embd = api.mtmd_helper_image_get_decoder_pos(image, n_past), api.mtmd_get_output_embd(ctx)
            pos = np.array([getattr(place, axis) for axis in "tyxz" for place in places])
            batch = api.llama_batch(len(embd), embd=embd, pos=pos, seq_id=np.ones((len(embd), 1), int))
            assert api.llama_decode(lctx, batch) == 0
        else:
            api.mtmd_encode_chunk(ctx, chunk)
            flat = api.mtmd_get_output_embd(ctx).ravel()
            assert api.mtmd_helper_decode_image_chunk(ctx, lctx, chunk, flat, n_past, 1, 2) == (0, following)
        n_past = following
    np.testing.assert_array_equal(api.llama_get_logits_ith(lctx, -1), evaluated(loaded, chunks))


def test_only_the_callers_text_obeys_parse_special(smol):
    vocab, around = api.llama_model_get_vocab(smol.model), "<fake_token_around_image>"
    ctx = mtmd.projector(smol.files[1], smol.model, media_marker=b"@", image_max_tokens=4)
    for parses in (False, True):
        first, _, last = map(mtmd.described, mtmd.listed(mtmd.tokenized(ctx, f"@{around}", [WIDE], False, parses)))
        assert first == api.llama_tokenize(vocab, f"{around}<global-img>", False, True)
        assert last == [first[0], *api.llama_tokenize(vocab, around, False, parses)]
    [text] = mtmd.listed(mtmd.tokenized(ctx, MARKER.encode() + b"\xff", []))
    assert mtmd.described(text) == api.llama_tokenize(vocab, MARKER.encode() + b"\xff", True, True)
    assert mtmd.listed(mtmd.tokenized(ctx, "", [], add_special=False)) == []


def test_bos_comes_only_if_asked_for(smol, tmp_path):
    model = engine.load(engine.rewrite(smol.files[0], tmp_path / "m.gguf", {"tokenizer.ggml.add_bos_token": True}))
    ctx = mtmd.projector(smol.files[1], model)
    plain, opened = (mtmd.described(mtmd.listed(mtmd.tokenized(ctx, MARKER, [WIDE], add))[0]) for add in (False, True))
    assert opened == [api.llama_vocab_bos(api.llama_model_get_vocab(model)), *plain]


def test_what_does_not_fit_is_not_begun_and_an_abort_says_where_it_stopped(smol):
    ctx = mtmd.projector(smol.files[1], smol.model)
    chunks = mtmd.tokenized(ctx, TEXT, [WIDE, TALL])
    lctx = engine.context(smol.model, n_ctx=api.mtmd_helper_get_n_tokens(chunks) - 1)
    assert api.mtmd_helper_eval_chunks(ctx, lctx, chunks, 0, 0, 512, True) == (1, 0)
    assert (last_position(lctx), api.mtmd_get_output_embd(ctx)) == (-1, None)
    n_text = api.mtmd_input_chunk_get_n_tokens(mtmd.listed(chunks)[0])
    for done, kept in ((2, 2), (n_text + 2, n_text), (n_text + 4, n_text + 4)):  # a tile has four tokens
        lctx, asked = engine.context(smol.model, n_ubatch=1), iter(range(10**6))
        api.llama_set_abort_callback(lctx, lambda data: next(data[0]) >= data[1], (asked, done))
        assert api.mtmd_helper_eval_chunks(ctx, lctx, chunks, 0, 0, 512, True) == (2, kept)
        assert last_position(lctx) == kept - 1


def test_an_image_that_ends_the_prompt_has_logits_for_an_attached_sampler(smol):
    lctx, [chunk, *_] = engine.context(smol.model), images_of(mtmd.tokenized(smol.ctx, MARKER, [WIDE]))
    api.llama_set_sampler(lctx, 0, api.llama_sampler_init_greedy())
    assert api.mtmd_helper_eval_chunk_single(smol.ctx, lctx, chunk, 0, 0, 1, True) == (0, 4)
    assert api.llama_get_sampled_token_ith(lctx, -1) == api.llama_get_logits_ith(lctx, -1).argmax()


def test_a_bitmap_is_a_copy_of_pixels_or_a_file(smol, tmp_path):
    WIDE.save(path := tmp_path / "wide.png")
    pixels = np.asfortranarray(np.array(WIDE))
    bitmaps = [api.mtmd_bitmap_init(131, 60, data) for data in (pixels, pixels.ravel(), memoryview(WIDE.tobytes()))]
    pixels[:] = 0
    bitmaps.append(api.mtmd_helper_bitmap_init_from_file(smol.ctx, path))
    bitmaps.append(api.mtmd_helper_bitmap_init_from_buf(smol.ctx, bytearray(path.read_bytes())))
    getters = [getattr(api, f"mtmd_bitmap_get_{name}") for name in ("nx", "ny", "n_bytes", "id", "data")]
    for bitmap in bitmaps:
        assert [get(bitmap) for get in getters] == [131, 60, 131 * 60 * 3, "", WIDE.tobytes()]


def test_chunks_last_as_long_as_their_list_and_copies_longer(smol):
    bitmap, chunks, text = mtmd.bitmap(WIDE), api.mtmd_input_chunks_init(), api.mtmd_input_text(MARKER)
    api.mtmd_bitmap_set_id(bitmap, b"wide")
    api.mtmd_tokenize(smol.ctx, chunks, text, [bitmap])
    api.mtmd_bitmap_free(bitmap)
    words, tile, *_ = members = mtmd.listed(chunks)
    image, copy = api.mtmd_input_chunk_get_tokens_image(tile), api.mtmd_input_chunk_copy(tile)
    assert [api.mtmd_input_chunk_get_id(one) for one in (words, tile, copy)] == [None, "wide", "wide"]
    assert (api.mtmd_image_tokens_get_id(image), api.mtmd_image_tokens_get_n_pos(image)) == ("wide", 4)
    assert api.mtmd_input_chunks_get(chunks, len(members)) is api.mtmd_input_chunk_get_tokens_text(tile) is None
    with pytest.raises(HandleError, match="belongs to a list"):
        api.mtmd_input_chunk_free(tile)
    with pytest.raises(HandleError, match="mtmd_bitmap has been freed"):
        api.mtmd_tokenize(smol.ctx, chunks, text, [bitmap])
    assert mtmd.listed(chunks) == members
    api.mtmd_encode(smol.ctx, image)
    embeddings = api.mtmd_get_output_embd(smol.ctx)
    api.mtmd_tokenize(smol.ctx, chunks, api.mtmd_input_text("other"), None)
    with pytest.raises(HandleError, match="mtmd_image_tokens has been freed"):
        api.mtmd_encode(smol.ctx, image)
    api.mtmd_input_chunks_free(chunks)
    api.mtmd_encode_chunk(other := mtmd.projector(smol.files[1], smol.model), copy)
    np.testing.assert_array_equal(api.mtmd_get_output_embd(other), embeddings)
    assert not embeddings.flags.writeable
    api.mtmd_input_chunk_free(copy)
    api.mtmd_free(other)
    for use, freed in ((api.mtmd_input_chunks_size, chunks), (api.mtmd_input_chunk_copy, copy), (api.mtmd_free, other)):
        with pytest.raises(HandleError, match="has been freed"):
            use(freed)


def test_audio_is_reported_as_unsupported(smol, tmp_path):
    keys = {"clip.has_vision_encoder": False, "clip.has_audio_encoder": True}
    hearing = engine.rewrite(smol.files[1], tmp_path / "audio.gguf", keys)
    assert api.mtmd_get_cap_from_file(smol.files[1]) == api.mtmd_caps(True, False)
    assert api.mtmd_get_cap_from_file(hearing) == api.mtmd_caps(False, False)
    questions = api.mtmd_support_vision, api.mtmd_support_audio, api.mtmd_get_audio_sample_rate
    assert [ask(smol.ctx) for ask in questions] == [True, False, -1]
    assert api.mtmd_bitmap_is_audio(mtmd.bitmap(WIDE)) is False
    with pytest.raises(UnsupportedError, match="audio is not supported"):
        mtmd.projector(hearing, smol.model)
    with pytest.raises(ArgumentError, match="is audio, which is not supported"):
        api.mtmd_helper_bitmap_init_from_buf(smol.ctx, b"RIFF\0\0\0\0WAVEfmt ")


@pytest.mark.parametrize("set_log", [api.mtmd_log_set, api.mtmd_helper_log_set])
def test_timings_are_logged_if_asked_for(smol, set_log):
    set_log(lambda level, text, lines: lines.append(text), lines := [])
    try:
        for expected in (False, True):
            ctx = mtmd.projector(smol.files[1], smol.model, print_timings=expected)
            api.mtmd_encode_chunk(ctx, images_of(mtmd.tokenized(ctx, MARKER, [WIDE]))[0])
            assert ("encoded 4 tokens of an image in" in "".join(lines)) == expected
    finally:
        set_log(None, None)


def test_refusals_name_the_cause_and_change_nothing(smol, load):
    (model_path, path), model, ctx = smol
    lctx, chunks = engine.context(model), mtmd.tokenized(ctx, MARKER, [WIDE])
    words, tile, *_ = mtmd.listed(chunks)
    image, decode = api.mtmd_input_chunk_get_tokens_image(tile), api.mtmd_helper_decode_image_chunk
    calls = {
        "has <__media__> 2 times, but the number of bitmaps is 1": lambda: mtmd.tokenized(ctx, TEXT, [WIDE]),
        "a list of bitmaps": lambda: api.mtmd_tokenize(ctx, chunks, api.mtmd_input_text(MARKER), mtmd.bitmap(WIDE)),
        "expected a mtmd_input_text": lambda: api.mtmd_tokenize(ctx, chunks, "text", []),
        "takes 12 bytes": lambda: api.mtmd_bitmap_init(2, 2, bytes(16)),
        r"but got \(60, 131, 3\)": lambda: api.mtmd_bitmap_init(60, 131, np.asarray(WIDE)),
        "not float64": lambda: api.mtmd_bitmap_init(1, 1, np.zeros(3)),
        "has no pixels": lambda: api.mtmd_bitmap_init(0, 1, b""),
        "is too large": lambda: api.mtmd_bitmap_init(9000, 9000, b""),
        "cannot read the image absent.png": lambda: api.mtmd_helper_bitmap_init_from_file(ctx, "absent.png"),
        "must be the bytes of an image file": lambda: api.mtmd_helper_bitmap_init_from_buf(ctx, "absent.png"),
        "media_marker cannot be empty": lambda: mtmd.projector(path, model, media_marker=""),
        "image_marker='@' is not supported": lambda: mtmd.projector(path, model, image_marker="@"),
        "cb_eval": lambda: mtmd.projector(path, model, cb_eval=print),
        "is above image_max_tokens": lambda: mtmd.projector(path, model, image_min_tokens=9, image_max_tokens=8),
        "not a vision projector": lambda: mtmd.projector(model_path, model),
        "is not a projector": lambda: api.mtmd_get_cap_from_file(model_path),
        "made for another projector": lambda: api.mtmd_encode_chunk(load("qwen3vl").ctx, tile),
        "no token 4 in a chunk of 4": lambda: api.mtmd_image_tokens_get_decoder_pos(image, 0, 4),
        "n_batch must be at least 1": lambda: api.mtmd_helper_eval_chunks(ctx, lctx, chunks, 0, 0, 0, True),
        "sequence": lambda: api.mtmd_helper_eval_chunks(ctx, lctx, chunks, 0, 1, 8, True),
        "has positions -1": lambda: api.mtmd_helper_eval_chunks(ctx, lctx, chunks, -1, 0, 8, True),
        "is text": lambda: decode(ctx, lctx, words, np.zeros((4, 64)), 0, 0, 8),
        r"has the shape \(64, 4\)": lambda: decode(ctx, lctx, tile, np.zeros((64, 4)), 0, 0, 8),
        "NaN": lambda: decode(ctx, lctx, tile, np.full((4, 64), np.nan), 0, 0, 8),
    }
    for message, call in calls.items():
        with pytest.raises((ArgumentError, UnsupportedError, ModelFileError), match=message):
            call()
    assert last_position(lctx) == -1


def test_the_names_load_without_pillow():
    source = "import sys, pyllama; print(pyllama.mtmd_default_marker(), 'PIL' in sys.modules)"
    assert commands.script(source).stdout.decode().split() == [MARKER, "False"]
