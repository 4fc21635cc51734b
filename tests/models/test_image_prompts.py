"""Images that have rows and columns, or whose tokens see each other, among text."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.core.running.context import Outcome
from pyllama.core.vision.decoding import decode_chunk
from pyllama.core.vision.projector import TokenLimits
from pyllama.errors import ArgumentError
from pyllama.ggml import GgufFile
from tests.support import engine, image_prompts, mtmd, projectors, tiny
from tests.support.architectures import EXACT
from tests.support.fake_device import FakeDevice
from tests.support.image_prompts import GEMMA, QWEN, EncodedImage, n_positions, read

EACH_KIND = ["qwen3vl", "qwen35", GEMMA]  # a plain cache, states, and windows


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return cache(lambda name: image_prompts.model_and_prompt(tmp_path_factory.mktemp(name), name))


def context(model, **params):
    return engine.context(model, **EXACT | params)


def error_from_recorded(name, logits):
    with np.load(image_prompts.RECORDING) as recorded:
        return engine.relative_error(logits[:, : image_prompts.COLUMNS], recorded[name])


@pytest.mark.parametrize("name", [*QWEN, GEMMA])
@pytest.mark.parametrize("sizes", [{}, {"n_batch": 9, "n_ubatch": 4}], ids=["whole", "small batches"])
def test_logits_are_the_recorded_ones(case, name, sizes):
    model, prompt = case(name)
    limit = 1e-4 if name == GEMMA else 1e-3  # an encoder keeps its keys and values as F16
    assert error_from_recorded(name, read(context(model, **sizes), prompt)) < limit


@pytest.mark.parametrize("name", [*QWEN, GEMMA])
def test_the_recording_tells_an_image_from_text(case, name):
    model, prompt = case(name)
    as_text = {"multi_axis": False, "causal": True}
    prompt = [
        EncodedImage(replace(one.chunk, **as_text), one.embeddings) if isinstance(one, EncodedImage) else one
        for one in prompt
    ]
    assert error_from_recorded(name, read(context(model), prompt)) > 1e-2


@pytest.mark.parametrize("name", image_prompts.WHOLE + image_prompts.SPELLED)
def test_a_text_with_images_gives_the_recorded_logits(tmp_path, name):
    """Gemma's images are longer than its window, and the batches shorter than they are."""
    model_file, projector = projectors.files(tmp_path, name)
    model = engine.load(model_file)
    eye, ctx = mtmd.projector(projector, model), context(model, n_ctx=1024, n_ubatch=8)
    chunks = mtmd.tokenized(eye, image_prompts.QUESTION.format(api.mtmd_default_marker()), image_prompts.images(name))
    with np.load(image_prompts.RECORDING) as recorded:
        length = recorded[f"{name}-length"]
        n_positions = api.mtmd_helper_get_n_pos(chunks) if api.mtmd_decode_use_mrope(eye) else length
        assert api.mtmd_helper_get_n_tokens(chunks) == length
        assert api.mtmd_helper_eval_chunks(eye, ctx, chunks, 0, 0, 64, True) == (0, n_positions)
        found = np.array(api.llama_get_logits_ith(ctx, -1))[: image_prompts.COLUMNS]
        assert engine.relative_error(found, recorded[f"{name}-last"]) < 1e-3


def test_a_device_gives_the_same(tmp_path):
    files = projectors.files(tmp_path, "qwen3vl")
    prompt = image_prompts.qwen_prompt("qwen3vl", projectors.load(*files))
    found = (read(context(engine.load(files[0], **where)), prompt) for where in ({}, {"devices": [FakeDevice("A")]}))
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("name", EACH_KIND)
@pytest.mark.parametrize("cut", [2, 3])
def test_copies_and_saved_state_go_on_alike(case, name, cut):
    model, prompt = case(name)
    ctx, other, position = context(model, n_seq_max=2), context(model), n_positions(prompt[:cut])
    read(ctx, prompt[:cut])
    api.llama_memory_seq_cp(api.llama_get_memory(ctx), 0, 1, -1, -1)
    api.llama_state_seq_set_data(other, api.llama_state_seq_get_data(ctx, 0), 0)
    expected = read(ctx, prompt[cut:], position)
    np.testing.assert_array_equal(read(ctx, prompt[cut:], position, sequence=1), expected)
    np.testing.assert_array_equal(read(other, prompt[cut:], position), expected)


@pytest.mark.parametrize("name", EACH_KIND)
def test_an_image_that_is_aborted_or_has_no_room_leaves_the_sequence_as_it_was(case, name):
    model, prompt = case(name)
    ctx, start = context(model, n_batch=9, n_ubatch=4), len(prompt[0])
    core, first = core_context(ctx), read(ctx, prompt[:1])
    core.should_abort = iter([False] * (0 if name == GEMMA else 5) + [True]).__next__
    assert decode_chunk(core, *prompt[1], 0, start) == Outcome.ABORTED
    core.should_abort = None
    assert (
        decode_chunk(core, *image_prompts.drawn((20, 20), prompt[1].embeddings.shape[1]), 0, start)
        == Outcome.CACHE_FULL
    )
    assert error_from_recorded(name, np.concatenate([first, read(ctx, prompt[1:], start)])) < 1e-3


def test_an_image_is_removed_whole_by_its_one_position(case):
    model, prompt = case("qwen2vl")
    ctx, start = context(model), len(prompt[0])
    memory, pages, expected = api.llama_get_memory(ctx), core_context(ctx).cache.pages, read(ctx, prompt)
    assert api.llama_memory_seq_pos_max(memory, 0) == n_positions(prompt) - 1
    assert api.llama_memory_seq_rm(memory, 0, start + 1, -1)
    assert (api.llama_memory_seq_pos_max(memory, 0), pages.length(0)) == (start, start + prompt[1].chunk.n_tokens)
    assert api.llama_memory_seq_rm(memory, 0, start, -1)
    assert pages.length(0) == start
    np.testing.assert_array_equal(read(ctx, prompt[1:], start), expected[start:])


@pytest.mark.parametrize("name", ["qwen2vl", "qwen3vl", "qwen35"])
def test_a_shift_moves_every_axis(case, name):
    """Only distances count, so a prompt that is shifted whole gives what it gave."""
    model, prompt = case(name)
    ctx = context(model)
    first = read(ctx, prompt[:4], 50)
    api.llama_memory_seq_add(api.llama_get_memory(ctx), 0, -1, -1, -37)
    rest = read(ctx, prompt[4:], 13 + n_positions(prompt[:4]))
    assert error_from_recorded(name, np.concatenate([first, rest])) < 1e-3


def test_windows_that_drop_cells_keep_all_that_a_long_image_sees(case):
    model, _ = case(GEMMA)
    text = (tiny.TOKENS[:100] * 3, image_prompts.TEXTS[1])
    prompt = [
        text[0],
        image_prompts.drawn((18, 18), causal=False),
        text[1],
        image_prompts.drawn((3, 3), causal=False),
        text[1],
    ]
    dropping, whole = (context(model, n_ctx=1024, n_ubatch=16, swa_full=full) for full in (False, True))
    np.testing.assert_array_equal(read(dropping, prompt), read(whole, prompt))
    assert api.llama_memory_seq_pos_min(api.llama_get_memory(dropping), 0) > 300


@pytest.mark.parametrize(("name", "kind"), [("qwen2vl", 8), ("qwen3vl", 40), ("qwen35", 40)])
def test_a_batch_of_embeddings_has_four_runs_of_positions(case, name, kind):
    model, prompt = case(name)
    ctx, (chunk, embeddings), start = context(model), prompt[1], len(prompt[0])
    assert (api.llama_model_rope_type(model), api.llama_model_n_embd_inp(model)) == (kind, embeddings.shape[1])
    first, pos = read(ctx, prompt[:1]), image_prompts.four_runs(chunk, start)
    for wrong, message in (
        (pos[: chunk.n_tokens], "must have four runs"),
        (pos - 2, f"continues at {start - 1} or later"),
        (np.where(pos > start, -1, pos), "by row and column must be from 0"),
    ):
        with pytest.raises(ArgumentError, match=message):
            api.llama_decode(ctx, api.llama_batch(chunk.n_tokens, embd=embeddings, pos=wrong))
    assert api.llama_decode(ctx, api.llama_batch(chunk.n_tokens, embd=embeddings, pos=pos)) == 0
    last = np.array(api.llama_get_logits(ctx))
    with pytest.raises(ArgumentError, match=f"continues at {start + 1} or later"):
        read(ctx, prompt[2:3], start)
    assert (
        error_from_recorded(name, np.concatenate([first, last, read(ctx, prompt[2:], n_positions(prompt[:2]))])) < 1e-3
    )


def test_a_file_with_time_last_takes_it_from_the_fourth_run(tmp_path):
    """The first run then only orders the cells."""
    model_file, _ = projectors.files(tmp_path, "qwen35")
    zyxt = engine.load(engine.rewrite(model_file, tmp_path / "zyxt.gguf", {"qwen35.rope.section_order": "zyxt"}))
    chunk, embeddings = image_prompts.drawn((3, 4))
    time, rows, columns, _ = image_prompts.four_runs(chunk, 9).reshape(4, -1)

    def logits(model, *runs):
        ctx = context(model)
        read(ctx, [image_prompts.TEXTS[0]])
        assert api.llama_decode(ctx, api.llama_batch(len(time), embd=embeddings, pos=np.concatenate(runs))) == 0
        return np.array(api.llama_get_logits(ctx))

    expected = logits(engine.load(model_file), time, rows, columns, 0 * time)
    np.testing.assert_array_equal(logits(zyxt, time + 20, rows, columns, time), expected)
    assert engine.relative_error(logits(zyxt, time, rows, columns, 0 * time), expected) > 1e-2


def test_other_models_refuse_rows_and_columns(case):
    with pytest.raises(ArgumentError, match="by row and column, which gemma3 does not take"):
        read(context(case(GEMMA)[0]), [image_prompts.drawn((2, 2), multi_axis=True)])


@pytest.mark.parametrize(
    ("size", "limits", "grid"),
    [  # as transformers' smart_resize gives them, for tokens of 28 pixels
        ((640, 480), {}, (17, 23)),
        ((4000, 3000), {}, (55, 73)),
        ((30, 20), {}, (3, 4)),
        ((640, 480), {"max_tokens": 64}, (6, 9)),
        ((640, 480), {"min_tokens": 1024}, (28, 37)),
        ((640, 480), {"max_tokens": 4}, (1, 2)),
        # It would pass the limit with these.
        ((3000, 20), {"max_tokens": 16}, (1, 16)),
        ((30, 20), {"min_tokens": 64, "max_tokens": 64}, (6, 9)),
    ],
)
def test_an_image_is_scaled_to_the_limits(tmp_path, size, limits, grid):
    projector = projectors.load(*projectors.files(tmp_path, "qwen2vl")).projector
    start, chunk, end = projector.parts(projectors.image(7, 5).resize(size), TokenLimits(**limits))
    assert (start, chunk.grid, end) == ("<|vision_start|>", grid, "<|vision_end|>")


@pytest.mark.parametrize("name", ["qwen2vl", "qwen25vl"])
def test_older_projectors_lack_some_sizes_and_swap_two_names(tmp_path, name):
    model, projector = projectors.files(tmp_path, name)
    tensors, names = GgufFile(projector).tensors, {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    swapped = {".".join(names.get(word, word) for word in own.split(".")): tensor for own, tensor in tensors.items()}
    keys = {"feed_forward_length": 0, "spatial_merge_size": None, "window_size": None}
    older = engine.rewrite(projector, tmp_path / "old.gguf", {f"clip.vision.{k}": v for k, v in keys.items()}, swapped)
    image = image_prompts.images(name)[0]
    np.testing.assert_array_equal(
        *(projectors.embeddings(projectors.load(model, one), image) for one in (projector, older))
    )
