"""Runs llama.cpp's converter for each line of JSON, in a process that has its own gguf package and imports torch once.

The converter knows only published tokenizers, so it writes none.
"""

import json
import sys
import traceback
from pathlib import Path

import conversion
import gguf
import torch

_NAMES = dict(gguf.TensorNameMap.block_mappings_cfg)


def convert(folder, target, options):
    config = conversion.ModelBase.load_hparams(Path(folder), False)
    known = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
    if gguf.MODEL_TENSOR.FFN_GATE_UP_EXP not in gguf.MODEL_TENSORS[known.model_arch]:
        options.pop("fuse_gate_up_exps", None)
    getattr(known, "lerp_weights", {}).clear()  # RWKV's class keeps them from one conversion to the next
    gguf.TensorNameMap.block_mappings_cfg = dict(_NAMES)  # an architecture's own names replace others' for good
    if config.get("model_type") == "nemotron_h":  # transformers' defaults would make it take a dense model for experts
        options["hparams"] = json.loads(Path(folder, "config.json").read_text())
    with torch.inference_mode():
        model = known(Path(folder), gguf.LlamaFileType.ALL_F32, Path(target), **options)
        writer = getattr(model, "impl", model)  # some classes only choose another
        writer.set_vocab = writer._set_vocab_none
        model.write()


answers, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    try:
        convert(*json.loads(line))
        print(json.dumps(""), file=answers, flush=True)
    except Exception:  # noqa: BLE001 - the test shows it
        print(json.dumps(traceback.format_exc()), file=answers, flush=True)
