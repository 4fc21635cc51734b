"""The same calls of the mtmd functions, here and in llama.cpp build 9222."""

import pytest

import include_api as api
from pyllama.ggml import GgufFile, constant
from tests.conformance import libllama
from tests.support import engine, mtmd, projectors


def _without_positions(path):
    name = "v.position_embd.weight"
    return {name: constant(0 * GgufFile(path).tensors[name].numpy())}


@pytest.mark.parametrize("name", ["qwen2vl", "qwen3vl"])
def test_chunks_positions_and_logits_are_llama_cpps(tmp_path, name):
    files, size = projectors.files(tmp_path, name), projectors.CASES[name].plain_size
    if name == "qwen3vl":  # that build scales the table of positions otherwise than transformers and later builds do
        files = files[0], engine.rewrite(files[1], tmp_path / "flat.gguf", tensors=_without_positions(files[1]))
    text, images = "Is <__media__> like <__media__>?", [projectors.image(*size), projectors.image(*size[::-1])]
    described, n_past, logits = libllama.ask(libllama.read_images, *files, text, images)
    lctx = engine.context(model := engine.load(files[0]))
    chunks = mtmd.tokenized(ctx := mtmd.projector(files[1], model), text, images)
    assert [mtmd.described(chunk) for chunk in mtmd.listed(chunks)] == described
    assert api.mtmd_helper_eval_chunks(ctx, lctx, chunks, 0, 0, 512, True) == (0, n_past)
    error = engine.relative_error(api.llama_get_logits_ith(lctx, -1), logits)
    print(f"\n{name}: {error:.2g} from llama.cpp")
    assert error < 5e-3
