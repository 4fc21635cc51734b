"""Records what transformers computes for the small T5 and Nomic BERT models, and how it translates with FLAN-T5."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.conformance import oracles
from tests.support import encoder_models as models
from tests.support import probes
from tests.support.encoder_models import CONFIGS, DECODERS, ROWS, SOURCE, TARGET


@torch.no_grad()
def outputs(folder, name):
    models.write_checkpoint(folder, name, models.NOMIC_IN_TRANSFORMERS if name == "nomic-bert" else None)
    kind, source = getattr(transformers, CONFIGS[name]["architectures"][0]), torch.tensor([SOURCE])
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not [key for key in loading["missing_keys"] if not key.startswith("pooler.")]
    if name not in DECODERS:
        return {"states": model(source).last_hidden_state[0].numpy()}
    found = model(source, decoder_input_ids=torch.tensor([TARGET]))
    return {"states": found.encoder_last_hidden_state[0].numpy(), "logits": found.logits[0].numpy()}


def translations():
    folder = oracles.checkpoint_folder(models.FLAN)
    tokenizer = oracles.transformers_tokenizer(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    replies = (model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=64) for text in models.PROMPTS)
    return [tokenizer.decode(reply[0], skip_special_tokens=True) for reply in replies]


def main():
    with tempfile.TemporaryDirectory() as folder:
        found = {name: outputs(Path(folder, name), name) for name in CONFIGS}
    rows = {f"{kind} {name}": values[ROWS] for name, each in found.items() for kind, values in each.items()}
    np.savez_compressed(probes.RECORDED / "encoders.npz", **rows)
    text = json.dumps(translations(), indent=1, ensure_ascii=False)
    (probes.RECORDED / "translations.json").write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
