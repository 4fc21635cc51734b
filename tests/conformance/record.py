"""Asks the oracles, and rewrites tests/recorded. `make record` runs it; set PYLLAMA_TEST_DATA and LLAMA_CPP_TOOLS."""

import importlib
import json
import tempfile
from pathlib import Path

import numpy as np

from pyllama.common.hub.locate import HubOptions, hub_model
from pyllama.ggml import GgmlType
from tests.conformance import oracles
from tests.support import engine, probes, skeletons, tiny
from tests.support.op_cases import QUANTS


def model_logits(scratch):
    arrays = {}
    for name in tiny.CONFIGS:
        folder = tiny.write_checkpoint(scratch / name, name)
        arrays[name] = oracles.transformers_logits(folder, tiny.TOKENS)[probes.TINY_ROWS]
    for name in (probes.SMOL, probes.GPT2):
        folder, key = oracles.checkpoint_folder(name), name.split("/")[1]
        tokens = oracles.transformers_tokenizer(folder)(probes.PROSE).input_ids
        scores = engine.log_softmax(oracles.transformers_logits(folder, tokens))
        top = np.argsort(-scores)[:, : probes.TOP]
        arrays[f"{key}.tokens"], arrays[f"{key}.top"] = np.int32(tokens), np.int32(top)
        arrays[f"{key}.log_p"] = np.float32(np.take_along_axis(scores, top, 1))
    return arrays


def text_answers(path):
    vocab, answers = oracles.LlamaCppVocab(path), []
    for text in probes.TEXTS:
        plain, special = vocab.tokenize(text), vocab.tokenize(text, True, True)
        texts = [vocab.detokenize(special, *flags).decode() for flags in ((True, False), (False, True))]
        answers.append({"plain": plain, "special": special, "texts": texts})
    return answers


def tokenizers(scratch):
    answers = {"smollm": text_answers(hub_model(probes.SMOL, HubOptions()))}
    for name in ("llama-spm", "gpt-2"):
        answers[name] = text_answers(engine.public_data(f"vocab/ggml-vocab-{name}.gguf"))
    source = engine.public_data("vocab/ggml-vocab-gpt-2.gguf")
    for name in ("llama-bpe", "qwen2", "tekken", "default"):
        vocab = oracles.LlamaCppVocab(engine.rewrite(source, scratch / f"{name}.gguf", {"tokenizer.ggml.pre": name}))
        answers[f"pre-{name}"] = [probes.digest(vocab.tokenize(text)) for text, _ in probes.public_cases(source)]
    return answers


def samplers():
    logits, answers = probes.sampler_logits(), {}
    for name, steps in probes.CHAINS.items():
        ids, left, _ = oracles.llama_cpp_sampler(steps, logits, probes.HISTORY)()
        draw = oracles.llama_cpp_sampler([*steps, ("dist", probes.DRAW_SEED)], logits, probes.HISTORY)
        answers[name] = {
            "ids": probes.digest(ids),
            "logits": left[:20],
            "draws": [draw()[2] for _ in range(probes.DRAWS)],
        }
    return answers


def chats():
    tokenizer = oracles.transformers_tokenizer(oracles.checkpoint_folder(probes.SMOL))
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in probes.CHATS
    ]
    dialect = tokenizer.apply_chat_template(probes.CHATS[1], chat_template=probes.DIALECT_TEMPLATE, tokenize=False)
    return {"prompts": prompts, "dialect": dialect}


def quantization_mixes(scratch):
    return {
        name: [probes.digest(oracles.llama_cpp_types(words)) for words in skeletons.dry_runs(scratch, name).values()]
        for name in skeletons.SKELETONS
    }


def encodings():
    values, _ = probes.weights_and_importance()
    answers = {}
    for type in (*QUANTS, GgmlType.F8_E4M3):
        for label, weighing in probes.importances().items():
            if weighing is not None or type.name not in ("IQ1_S", "IQ2_XXS", "IQ2_XS"):  # ggml aborts on those
                data = oracles.ggml_encode(values, type, weighing)
                error = probes.squared_error(oracles.ggml_decode(data, type), values, weighing)
                answers[type.name + label] = {"bytes": probes.digest(data.tobytes()), "error": error}
    return answers


def main():
    with tempfile.TemporaryDirectory() as scratch:
        np.savez_compressed(probes.RECORDED / "logits.npz", **model_logits(Path(scratch)))
        for name, answers in {
            "tokenizers": tokenizers(Path(scratch)),
            "samplers": samplers(),
            "chats": chats(),
            "quantization_mixes": quantization_mixes(Path(scratch)),
            "encodings": encodings(),
        }.items():
            lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answers.items())
            (probes.RECORDED / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
    for found in sorted(Path(__file__).parent.glob("record_*.py")):
        importlib.import_module(f"{__package__}.{found.stem}").main()


if __name__ == "__main__":
    main()
