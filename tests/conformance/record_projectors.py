"""Records shapes and transformers' embeddings for the small models that see: those named as arguments, or else all."""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

from benchmarks.mtmd import LlamaCppVision
from tests.conformance import pillow_processors, torch_projectors
from tests.support import projectors
from tests.support.projectors import CASES

_OWN = "model.mm_projector."
_OF_LAYOUT = re.compile("num_|grids|aspect_ratios")  # what only a prompt needs of a processor


def model_class(name):
    return getattr(transformers, CASES[name].config["architectures"][0])


def own_projector(name):
    config = CASES[name].config
    widths = (config[part]["hidden_size"] for part in ("vision_config", "text_config"))
    return torch_projectors.projector(CASES[name].own_projector, *widths)


def checkpoint_shapes(name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CASES[name].config))
        config = transformers.AutoConfig.from_pretrained(folder)
        if is_apart := CASES[name].own_shapes and hasattr(config, "text_config"):
            transformers.AutoModelForCausalLM.from_config(config.text_config).save_pretrained(folder)
        else:
            model_class(name)(config).save_pretrained(folder)
        with safe_open(Path(folder, "model.safetensors"), "pt") as file:
            shapes = {tensor: file.get_slice(tensor).get_shape() for tensor in sorted(file.keys())}
    if is_apart:
        return {tensor.replace("model.", "model.language_model.", 1): shape for tensor, shape in shapes.items()}
    own = own_projector(name).state_dict() if CASES[name].own_projector else {}
    return shapes | {_OWN + tensor: list(values.shape) for tensor, values in own.items()}


def transformers_model(name, folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = model_class(name).from_pretrained(folder, **options)
    assert not loading["missing_keys"]
    if model.config.model_type == "mllama":  # it takes these layers' outputs, where the authors take their inputs
        vision = model.model.vision_model
        vision.intermediate_layers_indices = [layer - 1 for layer in vision.intermediate_layers_indices]
    if CASES[name].own_projector:
        model.model.multi_modal_projector = own = own_projector(name)
        tensors = load_file(Path(folder, "model.safetensors"))
        own.load_state_dict({key.removeprefix(_OWN): tensors[key] for key in tensors if key.startswith(_OWN)})
    return model


def image_processor(folder):
    """The one that scales with Pillow."""
    kind = json.loads(Path(folder, "preprocessor_config.json").read_text())["image_processor_type"]
    return pillow_processors.image_processor(kind.removesuffix("Fast")).from_pretrained(folder)


def _with_breaks(model, rows, size):
    """Pixtral's, which transformers has as tokens."""
    side = model.config.vision_config.patch_size * getattr(model.config, "spatial_merge_size", 1)
    end = model.get_input_embeddings().weight[projectors.FIRST_ADDED + 1][None].detach().numpy()
    return np.concatenate([part for row in np.split(rows, int(size[0]) // side) for part in (row, end)][:-1])


def _with_marks(model, tiles, across):
    """MiniCPM-V 4.7's, which transformers has as tokens."""

    def mark(name):
        return model.get_input_embeddings().weight[getattr(model.config, f"{name}_id")][None]

    parts = [mark("image_start"), tiles[0], mark("image_end")]
    for at, tile in enumerate(tiles[1:]):
        parts += [mark("newline")] * (at > 0 and at % across == 0) + [mark("slice_start"), tile, mark("slice_end")]
    return torch.cat(parts).detach().numpy()


def _cross_attended(model, inputs):
    """Llama 3.2 Vision's patches, without those of blank tiles, and then its image token."""
    tiles = int(inputs.pop("num_tiles")[0][0])
    rows = model.model.multi_modal_projector(model.model.vision_model(**inputs).last_hidden_state)[0, 0, :tiles]
    token = model.get_input_embeddings().weight[model.config.image_token_index]
    return torch.vstack([*rows, token]).detach().numpy()


def phi4_token_counts(inputs):
    """Its processor counts 16 rows of 17 tokens for the whole image, whatever its size. Here they are 4 of 5."""
    return [int(count) - 16 * 17 + 4 * 5 for count in inputs.pop("num_img_tokens")]


def _of_phi4_multimodal(model, inputs):
    ids = torch.full((1, *phi4_token_counts(inputs)), model.config.vision_config.image_token_id)
    rows = model.model.embed_tokens_extend.image_embed(ids, model.get_input_embeddings()(ids), **inputs)
    return rows[0].detach().numpy()


def transformers_embeddings(name, folder, image):
    """From the image itself, so that scaling and cutting are compared too."""
    if CASES[name].own_projector == "phi3v":
        model = transformers_model(name, folder).model
        return model.multi_modal_projector(model.vision_tower, image, CASES[name].preprocessor).detach().numpy()
    inputs = image_processor(folder)([image], return_tensors="pt")
    if "num_img_tokens" in inputs:
        return _of_phi4_multimodal(transformers_model(name, folder), inputs)
    model, given = transformers_model(name, folder), {key: inputs[key] for key in inputs if not _OF_LAYOUT.match(key)}
    if model.config.model_type == "mllama":
        return _cross_attended(model, inputs)
    with torch.no_grad():
        found = getattr(model, "model", model).get_image_features(**given)
    columns = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
    rows = np.hstack([torch.cat([part.reshape(-1, part.shape[-1]) for part in own]).numpy() for own in columns])
    if model.config.model_type == "minicpmv4_7":
        return _with_marks(model, found.pooler_output, inputs["grids"][0][1])
    return _with_breaks(model, rows, inputs["image_sizes"][0]) if "[IMG_BREAK]" in CASES[name].tokens else rows


def llama_cpp_embeddings(name, folder, image):
    rows = LlamaCppVision(*projectors.converted(folder, case=CASES[name])).embeddings(np.asarray(image))
    if CASES[name].config["model_type"] != "gemma3n":
        return rows
    # llama.cpp leaves out the embedding of the token that ends an image.
    config, tensors = transformers.AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    embedder = transformers.models.gemma3n.modeling_gemma3n.Gemma3nMultimodalEmbedder(
        config.vision_config, config.text_config
    )
    embedder.load_state_dict({key: tensors[f"model.embed_vision.{key}"] for key in embedder.state_dict()})
    return np.vstack([rows, embedder(input_ids=torch.tensor([config.eoi_token_id])).detach().numpy()])


def main(names=CASES):
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            shapes = checkpoint_shapes(name)
            folder = projectors.write_checkpoint(Path(scratch, name), name, shapes, for_transformers=True)
            oracle = llama_cpp_embeddings if CASES[name].own_shapes else transformers_embeddings
            embeddings = oracle(name, folder, projectors.image(*CASES[name].size))
            text = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
            np.savez_compressed(projectors.recording(name), shapes=text, embeddings=embeddings)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
