"""Records what transformers computes from the small checkpoints with other settings."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support import settings
from tests.support.architectures import TOKENS


def _logits(folder):
    sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits[0, -1].numpy()


def main():
    with tempfile.TemporaryDirectory() as folder:
        answers = {name: _logits(settings.write(Path(folder, name), name)) for name in settings.SETTINGS}
    np.savez_compressed(settings.RECORDING, **answers)


if __name__ == "__main__":
    main()
