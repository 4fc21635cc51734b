"""Records what transformers, peft and llama.cpp give for the cases of tests/support/embedding_cases.py."""

import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from tests.conformance import oracles
from tests.support import embedding_cases as cases
from tests.support import engine, probes, tiny, tiny_adapters, tiny_encoders


@torch.no_grad()
def mean_embeddings(folder, texts):
    """Of texts that are cut as sentence-transformers cuts them."""
    model, tokenizer = transformers.AutoModel.from_pretrained(folder), oracles.transformers_tokenizer(folder)
    inputs = [tokenizer(text, return_tensors="pt", truncation=True, max_length=cases.MINILM_LENGTH) for text in texts]
    return np.array([model(**one)[0][0].mean(0).numpy() for one in inputs])


@torch.no_grad()
def class_scores(folder, query, documents):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = oracles.transformers_tokenizer(folder)
    return np.array([model(**tokenizer([query], [text], return_tensors="pt"))[0][0].numpy() for text in documents])


@torch.no_grad()
def hidden_states(folder, tokens):
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    return torch.cat(model(torch.tensor([tokens]), output_hidden_states=True).hidden_states).numpy()


@torch.no_grad()
def adapted_logits(base, adapter, tokens):
    """Of the merged model. A tied matrix cannot take a change as embedding and another as head, so it stays apart."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = peft.PeftModel.from_pretrained(model, adapter)
    is_shared = model.config.tie_word_embeddings and "lm_head" in adapted.peft_config["default"].target_modules
    return (adapted if is_shared else adapted.merge_and_unload())(torch.tensor([tokens])).logits[0].numpy()


def llama_embedding(*flags):
    """Its logging thread may scramble the output or lose the end, so this waits for two whole runs that agree."""
    seen = set()
    for _ in range(50):
        done = oracles.llama_cpp_tool("llama-embedding", "-c", 512, "-b", 512, *flags)
        assert done.returncode == 0, done.stderr[-2000:]
        if done.stdout.endswith("\n\n") and not done.stdout.endswith("matrix:\n\n"):
            if done.stdout in seen:
                return done.stdout
            seen.add(done.stdout)
    raise AssertionError(f"no two whole outputs agreed: {done.stdout[-200:]}")


def answers(folder):
    found = {
        "minilm": mean_embeddings(oracles.checkpoint_folder(cases.MINILM), cases.TEXTS),
        "marco": class_scores(oracles.checkpoint_folder(cases.MARCO), cases.QUERY, cases.TEXTS)[:, 0],
    }
    for name in cases.DECODERS:
        found[f"states {name}"] = hidden_states(tiny.write_checkpoint(folder / name, name), cases.TOKENS)[:, cases.ROWS]
    for name in tiny_encoders.CONFIGS:
        checkpoint = tiny_encoders.write_checkpoint(folder / name, name)
        if name == "bert":
            tokens = oracles.transformers_tokenizer(checkpoint).encode(tiny_encoders.DOCUMENTS[1])
            found["states bert"] = hidden_states(checkpoint, tokens)[:, cases.ROWS]
        else:
            found[name] = class_scores(checkpoint, tiny_encoders.QUERY, tiny_encoders.DOCUMENTS)
    for name, (base, _) in tiny_adapters.LORAS.items():
        pair = tiny.write_checkpoint(folder / base, base), tiny_adapters.write_peft(folder / f"lora-{name}", name)
        found[f"lora {name}"] = adapted_logits(*pair, cases.TOKENS)[cases.ROWS]
    path, vectors = engine.tiny_gguf(folder / "deep", sizes=cases.DEEP), cases.control_vectors(folder)
    for name in cases.RUNS:
        found[f"run {name}"] = np.array(json.loads(llama_embedding(*cases.run_flags(name, path, vectors))), np.float32)
    return found


def layouts(folder):
    path = engine.tiny_gguf(folder / "deep", sizes=cases.DEEP)
    return [llama_embedding("-m", path, *flags) for flags in cases.LAYOUTS]


def main():
    with tempfile.TemporaryDirectory() as folder:
        np.savez_compressed(probes.RECORDED / "embeddings.npz", **answers(Path(folder)))
        text = json.dumps(layouts(Path(folder)), indent=0)
        (probes.RECORDED / "embedding_layouts.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
