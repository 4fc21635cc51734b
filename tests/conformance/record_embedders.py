"""Records what transformers, sentence-transformers and llama.cpp compute for the small models of embedders.py."""

import json
import os
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from sentence_transformers.sentence_transformer import modules

from pyllama.core.pooling import Pooling
from pyllama.ggml import GgmlType, GgufFile
from tests.support import embedders, probes, tiny
from tests.support.embedders import CONFIGS, DIFFUSION, FILES, MODULES, ROWS, TOKENS


def model_class(name):
    """LlamaModel is bidirectional if its config says so."""
    return getattr(transformers, CONFIGS[name]["architectures"][0].replace("Bidirectional", ""))


def checkpoint_shapes(folder, name):
    kind = model_class(name)
    kind(kind.config_class.from_dict(json.loads(json.dumps(CONFIGS[name])))).save_pretrained(folder)
    return {tensor: values.shape for tensor, values in load_file(folder / "model.safetensors").items()}


@torch.no_grad()
def transformers_results(folder, name):
    model, loading = model_class(name).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    tokens = torch.tensor([TOKENS])
    states = model.base_model(tokens).last_hidden_state
    found = {"states": states[0, ROWS]} | ({"scores": model(tokens).logits[0]} if "id2label" in CONFIGS[name] else {})
    if name in MODULES:
        features = {"token_embeddings": states, "attention_mask": torch.ones_like(tokens)}
        for at, (kind, settings) in enumerate(MODULES[name], 1):
            module = getattr(modules, kind)
            features = (module.load(str(folder / f"{at}_{kind}")) if settings else module())(features)
        pooled = features.get("sentence_embedding")
        found |= {"tokens": features["token_embeddings"][0, ROWS]} if pooled is None else {"pooled": pooled[0]}
    return {kind: values.numpy() for kind, values in found.items()}


def llama_cpp_result(path, kind):
    """`kind` is logits, tokens or scores."""
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), llama_cpp.llama_model_default_params())
    assert model
    params = llama_cpp.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 1
    params.type_k = params.type_v = GgmlType.F32
    params.embeddings, params.flash_attn_type = kind != "logits", 0
    params.pooling_type = Pooling.RANK if kind == "scores" else Pooling.NONE
    ctx, batch = llama_cpp.llama_init_from_model(model, params), llama_cpp.llama_batch_init(len(TOKENS), 0, 1)
    batch.n_tokens = len(TOKENS)
    for at, token in enumerate(TOKENS):
        batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0], batch.logits[at] = token, at, 1, 0, 1
    assert llama_cpp.llama_decode(ctx, batch) == 0
    if kind == "scores":
        found = llama_cpp.llama_get_embeddings_seq(ctx, 0)[: llama_cpp.llama_model_n_cls_out(model)]
    elif kind == "logits":
        found = [llama_cpp.llama_get_logits_ith(ctx, row)[: tiny.N_VOCAB] for row in ROWS]
    else:
        found = [
            llama_cpp.llama_get_embeddings_ith(ctx, row)[: llama_cpp.llama_model_n_embd_out(model)] for row in ROWS
        ]
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(ctx)
    llama_cpp.llama_model_free(model)
    return np.array(found, np.float32)


def answers(folder):
    found = {}
    for name in CONFIGS:
        shapes = checkpoint_shapes(folder / f"{name}-shapes", name)
        results = transformers_results(embedders.write_checkpoint(folder / name, name, shapes), name)
        results["shapes"] = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
        found |= {f"{kind} {name}": values for kind, values in results.items()}
    for name in FILES | DIFFUSION:
        path = embedders.gguf(folder, name)
        kinds = ["logits"] if name in DIFFUSION else ["tokens", *["scores"] * ("cls.weight" in GgufFile(path).tensors)]
        found |= {f"{kind} {name}": llama_cpp_result(path, kind) for kind in kinds}
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        np.savez_compressed(probes.RECORDED / "embedders.npz", **answers(Path(folder)))


if __name__ == "__main__":
    main()
