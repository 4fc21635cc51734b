"""Files that an earlier release wrote, perhaps on another CPU, so results are near a fresh run's and not the same."""

import pickle
import shutil

import gguf
import numpy as np
import pytest

import pyllama as ll
from pyllama.api.state import load_prompt
from tests.promises.models import KINDS, TEXT, TOKENS, write_model
from tests.promises.writers import API_KEY, CHUNK_SIZE, N_CHUNKS, SAVED, SHARED, STORED, WRITERS
from tests.support import commands
from tests.support.engine import context, decode_all, load, log_softmax, relative_error
from tests.support.server import serving

TOLERANCE = 1e-3  # the cache is F16, and a last bit can round either way


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: write_model(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


def fresh_logits(path):
    return decode_all(context(load(path)), TOKENS)


def test_every_stored_file_has_a_writer():
    assert {path.name for path in STORED.iterdir()} == set(WRITERS)


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_state_goes_on(models, kind):
    ctx, fresh = context(load(models[kind]), n_ctx=64, n_seq_max=2), fresh_logits(models[kind])
    assert ll.llama_state_load_file(ctx, STORED / f"{kind}-whole-v1.state") == TOKENS[:SAVED]
    for sequence, length in enumerate((SAVED, SHARED)):
        assert relative_error(decode_all(ctx, TOKENS[length:], sequence), fresh[length:]) < TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
def test_a_sequences_state_goes_on_under_another_id(models, kind):
    ctx = context(load(models[kind]), n_seq_max=3)
    assert ll.llama_state_seq_load_file(ctx, STORED / f"{kind}-sequence-v1.state", 2) == TOKENS[:SAVED]
    assert relative_error(decode_all(ctx, TOKENS[SAVED:], 2), fresh_logits(models[kind])[SAVED:]) < TOLERANCE


def test_a_pickled_llama_state_goes_on(models):
    llm = ll.Llama(models["plain"])
    llm.load_state(pickle.loads((STORED / "plain-llama-v1.pickle").read_bytes()))
    llm.eval(TOKENS[SAVED:])
    assert llm.input_ids.tolist() == TOKENS
    assert relative_error(np.array(llm.eval_logits[-1]), fresh_logits(models["plain"])[-1]) < TOLERANCE


@pytest.mark.parametrize("name", ["plain-prompt-cache-v1.state", "plain-prompt-cache-v1-digest.state"])
def test_a_prompt_cache_is_used_and_extended(models, tmp_path, name):
    cache = shutil.copy(STORED / name, tmp_path)
    done = commands.run("llama-completion", "-m", models["plain"], "-p", TEXT, "-n", 0, "--prompt-cache", cache, "-v")
    assert f"holds {SAVED} tokens" in done.stderr.decode()
    ctx = context(load(models["plain"]))
    assert ll.llama_state_load_file(ctx, cache) == TOKENS
    ll.llama_memory_seq_rm(ll.llama_get_memory(ctx), 0, SAVED, -1)
    assert relative_error(decode_all(ctx, TOKENS[SAVED:]), fresh_logits(models["plain"])[SAVED:]) < TOLERANCE


def test_a_slot_file_resumes_from_its_end_and_from_a_snapshot(models):
    fresh = log_softmax(fresh_logits(models["hybrid"]))
    with serving("-m", models["hybrid"], "--slot-save-path", STORED, "-np", 1) as server:
        for length, cached in ((len(TEXT), SAVED), (SAVED, SAVED - 1)):
            assert server.post("/slots/0?action=restore", filename="hybrid-slot-v1.state")["n_restored"] == SAVED
            reply = server.post("/completion", prompt=TEXT[:length], n_predict=1, n_probs=5, ignore_eos=True)
            assert reply["timings"]["cache_n"] == cached
            best = reply["completion_probabilities"][0]["top_logprobs"]
            assert [t["logprob"] for t in best] == pytest.approx([fresh[length - 1, t["id"]] for t in best], abs=1e-2)


def test_a_slot_file_with_an_owner_is_that_keys_and_one_without_is_anyones(models):
    restore, owned = "/slots/0?action=restore", "hybrid-slot-v1-digest-owner.state"
    with serving("-m", models["hybrid"], "--slot-save-path", STORED, "--api-key", f"{API_KEY},other") as server:
        server.http.headers["x-api-key"] = "other"
        assert server.post(restore, filename="hybrid-slot-v1.state")["n_restored"] == SAVED
        assert "another API key" in server.refusal(restore, filename=owned)["message"]
        server.http.headers["x-api-key"] = API_KEY
        assert server.post(restore, filename=owned)["n_restored"] == SAVED


@pytest.mark.parametrize("factor", [-1, 2])
@pytest.mark.parametrize(("kind", "name", "sequence"), [("plain", "prompt-cache", -1), ("hybrid", "slot", 0)])
def test_a_file_without_a_digest_is_not_used_after_an_edit_to_one_embedding(
    models, tmp_path, kind, name, sequence, factor
):
    edited = shutil.copy(models[kind], tmp_path)
    [table] = [tensor for tensor in gguf.GGUFReader(edited, "r+").tensors if tensor.name == "token_embd.weight"]
    table.data[TOKENS[1]] *= factor
    path = STORED / f"{kind}-{name}-v1.state"
    assert load_prompt(context(load(models[kind]), n_ubatch=5), path, sequence) == TOKENS[:SAVED]
    assert load_prompt(context(load(edited)), path, sequence) == []


def tensors_of(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def test_importance_matrices_of_both_forms_merge(tmp_path):
    new, old = STORED / "plain-importance-v1.gguf", STORED / "plain-importance-v1.dat"
    files = ("--in-file", new, "--in-file", old)
    commands.output("llama-imatrix", *files, "-c", CHUNK_SIZE, "-o", tmp_path / "merged.gguf")
    one, merged = tensors_of(new), tensors_of(tmp_path / "merged.gguf")
    assert one["blk.1.ffn_down.weight.counts"] == N_CHUNKS * CHUNK_SIZE
    assert merged.keys() == one.keys()
    for name, values in one.items():
        np.testing.assert_allclose(merged[name], 2 * values, rtol=1e-5)


def test_an_importance_matrix_lowers_the_error_that_it_weighs(models, tmp_path):
    matrix, name = STORED / "plain-importance-v1.gguf", "blk.1.ffn_down.weight"
    commands.output("llama-quantize", "--imatrix", matrix, "--pure", models["plain"], tmp_path / "q.gguf", "Q4_0")
    weights, kind = tensors_of(models["plain"])[name], gguf.GGMLQuantizationType.Q4_0

    def error(blocks):
        return (tensors_of(matrix)[f"{name}.in_sum2"] * (gguf.dequantize(blocks, kind) - weights) ** 2).sum()

    assert error(tensors_of(tmp_path / "q.gguf")[name]) < 0.9 * error(gguf.quantize(weights, kind))
