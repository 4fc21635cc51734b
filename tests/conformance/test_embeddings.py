"""Embeddings, ranks and adapters on real models, and files exchanged with llama.cpp in both directions."""

import json
import os
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from pyllama_tools.convert import main as llama_convert
from pyllama_tools.embedding.main import main as llama_embedding
from sentence_transformers import SentenceTransformer

import include_api as api
from pyllama import Llama
from pyllama.api.context import core_context
from pyllama.common.embedding import embed, hidden_states, normalize, rerank, truncated
from tests.conformance import oracles
from tests.conformance import record_embeddings as answers
from tests.support import embedding_cases as cases
from tests.support import engine, probes, tiny_adapters
from tests.support.server import serving


def wiki_lines(count):
    lines = engine.public_data("wikitext-2-test-head.txt").read_text(encoding="utf-8").splitlines()
    return [line.strip()[:1500] for line in lines if line.strip()][:count]


def opened(path, **params):
    return engine.context(engine.load(path), **{"n_seq_max": 8, "embeddings": True} | params)


def embedded(ctx, texts):
    vocab = api.llama_model_get_vocab(api.llama_get_model(ctx))
    inputs = [truncated(core_context(ctx), api.llama_tokenize(vocab, text, True, False)) for text in texts]
    return normalize(embed(ctx, inputs), 2)


def both_tools(capsys, *flags):
    flags = [*map(str, flags), "--embd-output-format", "array", "-t", "1"]
    assert llama_embedding(flags) == 0
    return [np.array(json.loads(text)) for text in (capsys.readouterr().out, answers.llama_embedding(*flags))]


def test_the_recorded_answers_are_still_the_oracles(tmp_path):
    recorded, fresh = probes.recorded("embeddings"), answers.answers(tmp_path)
    assert recorded.keys() == fresh.keys()
    assert max(engine.relative_error(recorded[name], fresh[name]) for name in fresh) < 1e-3


@pytest.mark.parametrize("converter", ["ours", "llama.cpp's"])
def test_minilm_embeds_as_in_transformers(from_hub, tmp_path, converter):
    folder, texts = oracles.checkpoint_folder(cases.MINILM), ["", *wiki_lines(40)]
    path = from_hub(cases.MINILM) if converter == "ours" else oracles.llama_cpp_convert(folder, tmp_path / "m", "f16")
    cosines = (
        embedded(opened(path, n_ctx=cases.MINILM_LENGTH), texts) * normalize(answers.mean_embeddings(folder, texts), 2)
    ).sum(-1)
    print(f"least cosine {cosines.min():.7f}")
    assert cosines.min() >= 0.999


def test_ms_marco_ranks_as_in_transformers(from_hub):
    query, texts = "Which plays did Robert Boulter star in?", wiki_lines(40)
    expected = answers.class_scores(oracles.checkpoint_folder(cases.MARCO), query, texts)[:, 0]
    errors = np.abs(rerank(opened(from_hub(cases.MARCO)), query, texts) - expected)
    print(f"largest error {errors.max():.4f}")
    assert errors.max() <= 0.05


@pytest.mark.parametrize("pooling", ["none", "mean", "cls", "last"])
def test_llama_cpp_reads_our_bert_and_pools_alike(from_hub, capsys, pooling):
    ours, theirs = both_tools(
        capsys, "-m", from_hub(cases.MINILM), "-p", "no\nBerlin has museums", "--pooling", pooling
    )
    assert (ours * theirs).sum(-1).min() > 0.9999


def test_smols_hidden_states_are_transformers(from_hub):
    ctx = opened(from_hub(f"{probes.SMOL}:BF16"))
    tokens = api.llama_tokenize(api.llama_model_get_vocab(api.llama_get_model(ctx)), cases.TEXTS[0], True, False)
    expected = answers.hidden_states(oracles.checkpoint_folder(probes.SMOL), tokens)
    worst = max(map(engine.relative_error, hidden_states(ctx, tokens, range(len(expected))), expected))
    print(f"largest relative error {worst:.1e}")
    assert worst < 2e-3


def test_a_lora_that_peft_saved_matches_its_merged_model(from_hub, tmp_path):
    base, tokens = oracles.checkpoint_folder(probes.SMOL), list(range(1000, 1032))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(tmp_path / "peft")
    assert llama_convert([str(tmp_path / "peft"), "-o", str(tmp_path / "lora.gguf")]) == 0
    path, expected = from_hub(f"{probes.SMOL}:BF16"), answers.adapted_logits(base, tmp_path / "peft", tokens)
    ctx = engine.context(engine.load(path))
    adapter = api.llama_adapter_lora_init(api.llama_get_model(ctx), tmp_path / "lora.gguf")
    api.llama_set_adapters_lora(ctx, [adapter], [1])
    adapted, plain = (
        engine.mean_kl(expected, x) for x in (engine.decode_all(ctx, tokens), engine.logits_of(path, tokens))
    )
    print(f"mean KL {adapted:.1e}, and {plain:.1e} without the adapter")
    assert adapted < 1e-5
    assert plain > 0.05


@pytest.mark.parametrize("name", ["plain", "ends", "patterns"])
def test_llama_cpp_reads_our_lora_and_scales_it_alike(tmp_path, capsys, name):
    base = engine.tiny_gguf(tmp_path)
    flags = ("--lora-scaled", f"{tiny_adapters.lora_gguf(tmp_path, base, name)}:0.75", "--pooling", "last")
    assert engine.relative_error(*both_tools(capsys, "-m", base, "-p", cases.PROMPTS, *flags)) < 3e-3


@pytest.mark.parametrize("name", ["plain", "ends"])
def test_we_read_llama_cpps_lora(tmp_path, name):
    model, source = engine.load(engine.tiny_gguf(tmp_path)), oracles.llama_cpp_source()
    words = [tiny_adapters.write_peft(tmp_path / "peft", name), "--base", tmp_path / "llama", "--outtype", "f32"]
    command = [sys.executable, source / "convert_lora_to_gguf.py", *words, "--outfile", tmp_path / "lora.gguf"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source / "gguf-py")}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    ctx = engine.context(model)
    api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(model, tmp_path / "lora.gguf")], [1])
    found = engine.decode_all(ctx, cases.TOKENS)[cases.ROWS]
    assert engine.relative_error(found, probes.recorded("embeddings")[f"lora {name}"]) < 1e-3


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_long_text_and_special_tokens_embed_as_in_sentence_transformers(from_hub, name):
    texts = [" ".join(wiki_lines(6)), "Use <s>old</s> text, <mask> or [SEP] and [MASK].", "  padded \n"]
    repository = f"sentence-transformers/{name}"
    expected = SentenceTransformer(repository, device="cpu").encode(texts, normalize_embeddings=True)
    with serving("-m", from_hub(repository), "--truncate") as server:
        served = [one["embedding"] for one in server.post("/v1/embeddings", input=texts)["data"]]
    for found in (served, Llama(from_hub(repository), embedding=True).embed(texts, normalize=True, truncate=True)):
        cosines = (np.array(found) * expected).sum(-1)
        print(f"least cosine {cosines.min():.7f}")
        assert cosines.min() >= 0.9999
