"""transformers' image processors, scaling with Pillow.

Some exist only for torchvision, which is not installed. Those run their own code, over three functions from here.
"""

import importlib
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import image_processing_backends as backends

_MODULES = {"Lfm2Vl": "lfm2_vl", "Llama4": "llama4", "Gemma4Unified": "gemma4_unified"}
_MODULES["Phi4Multimodal"] = "phi4_multimodal"


def _resize(images, size, interpolation=Image.BILINEAR, antialias=True):
    flat = images.reshape(-1, *images.shape[-3:]).movedim(1, -1).numpy()
    scaled = [np.asarray(Image.fromarray(one).resize((int(size[1]), int(size[0])), interpolation)) for one in flat]
    return torch.tensor(np.stack(scaled)).movedim(-1, 1).reshape(*images.shape[:-2], *scaled[0].shape[:2])


def _pad(images, padding, fill):
    left, top, right, bottom = map(int, padding)
    return torch.nn.functional.pad(images, (left, right, top, bottom), value=fill[0])


class _Backend(backends.BaseImageProcessor):
    def __init__(self, **settings):
        super().__init__(**settings)
        self._set_attributes(**settings)

    def process_image(self, image, **options):
        return torch.tensor(np.array(image)).movedim(-1, 0)

    def resize(self, images, size, resample, **options):
        if options.get("antialias") is False:  # of floats, where torchvision calls this
            return torch.nn.functional.interpolate(images[None], (size.height, size.width), mode="bicubic")[0]
        return _resize(images, (size.height, size.width), resample)

    def rescale_and_normalize(self, images, do_rescale, factor, do_normalize, mean, deviation):
        mean, deviation = (torch.tensor(one)[:, None, None] for one in (mean, deviation))
        return (images * factor - mean) / deviation if do_normalize else images * factor


def image_processor(name):
    if not (folder := _MODULES.get(re.sub("ImageProcessor$", "", name))):
        return getattr(transformers, f"{name}Pil")
    functions = SimpleNamespace(resize=_resize, pad=_pad, InterpolationMode=int)
    packages = ("torchvision", "torchvision.transforms", "torchvision.transforms.v2")
    sys.modules.update(dict.fromkeys(packages, SimpleNamespace(functional=functions)))
    try:
        with mock.patch.object(backends, "TorchvisionBackend", _Backend):
            kind = getattr(importlib.import_module(f"transformers.models.{folder}.image_processing_{folder}"), name)
    finally:
        for package in packages:
            del sys.modules[package]
    kind.rescale_and_normalize = _Backend.rescale_and_normalize  # Llama 4's own rounds to bfloat16
    return kind
