"""Small seeded BERT and RoBERTa checkpoints."""

import json
import string

from safetensors.numpy import save_file

from pyllama.convert.hf.converter import convert
from pyllama.convert.quantize.recipes import RECIPES
from tests.support import tiny

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"[]", *string.ascii_lowercase, "one", "two", "three"]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
QUERY, DOCUMENTS = "one two", ["two three", "the quick brown fox jumps over the lazy dog, " * 2, "one"]

_BERT = {
    "model_type": "bert",
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 130,
    "layer_norm_eps": 1e-2,
    "type_vocab_size": 2,
}
_ROBERTA = _BERT | {"model_type": "roberta", "vocab_size": tiny.N_VOCAB, "type_vocab_size": 1, "pad_token_id": 1}
CONFIGS = {
    "bert": _BERT | {"architectures": ["BertModel"]},
    "bert-classes": _BERT
    | {"architectures": ["BertForSequenceClassification"], "id2label": {"1": "yes", "0": "no", "2": "maybe"}},
    "roberta-ranks": _ROBERTA
    | {"architectures": ["RobertaForSequenceClassification"], "id2label": {"0": "LABEL_0"}, "hidden_act": "gelu_new"},
}
MODULES = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in (("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize"))
]


def _shapes(config):
    width, inner, classes = config["hidden_size"], config["intermediate_size"], len(config.get("id2label", ()))
    body = f"{config['model_type']}." if classes else ""
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    for name, rows in tables.items():
        yield f"{body}embeddings.{name}_embeddings.weight", (config[rows], width)
    layer = {f"attention.{part}": (width, width) for part in ("self.query", "self.key", "self.value", "output.dense")}
    layer |= {"attention.output.LayerNorm": (width,), "intermediate.dense": (inner, width)}
    layer |= {"output.dense": (width, inner), "output.LayerNorm": (width,)}
    parts = {f"{body}encoder.layer.{at}.{name}": shape for at in range(2) for name, shape in layer.items()}
    pooler, head = f"{body}pooler.dense", "classifier"
    if config["model_type"] == "roberta":
        pooler, head = "classifier.dense", "classifier.out_proj"
    parts |= {f"{body}embeddings.LayerNorm": (width,), pooler: (width, width)}
    for name, shape in (parts | ({head: (classes, width)} if classes else {})).items():
        yield from {f"{name}.weight": shape, f"{name}.bias": shape[:1]}.items()


def write_checkpoint(folder, name="bert", *, config=(), files=(), edit=None):
    """`files` adds JSON files, or replaces them. None removes one."""
    tensors = tiny.drawn(_shapes(CONFIGS[name]))
    if edit:
        edit(tensors)
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    own = {"config.json": CONFIGS[name] | dict(config)}
    if name == "bert":
        own |= {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode_mean_tokens": True}}
    if name.startswith("bert"):
        (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
        roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
        own["tokenizer_config.json"] = roles | {"do_lower_case": True}
    else:
        start, pad, end = tiny.CONTROL
        frame = {"type": "RobertaProcessing", "cls": [start, 0], "sep": [end, 2]}
        own["tokenizer.json"] = tiny.tokenizer_json() | {"post_processor": frame}
        roles = {"bos": start, "cls": start, "eos": end, "sep": end, "pad": pad, "unk": pad, "mask": pad}
        own["tokenizer_config.json"] = {f"{role}_token": text for role, text in roles.items()}
    for file, content in (own | dict(files)).items():
        if content is not None:
            (folder / file).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return folder


def gguf(folder, name="bert", **changes):
    convert(write_checkpoint(folder / name, name, **changes), folder / f"{name}.gguf", RECIPES["F32"], name)
    return folder / f"{name}.gguf"
