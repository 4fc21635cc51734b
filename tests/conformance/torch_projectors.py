"""The projectors that transformers lacks, from PyTorch's layers, with the tensor names of their checkpoints."""

from collections import OrderedDict

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn


def _named(kind=nn.Sequential, **layers):
    return kind(OrderedDict(layers))


class _OnChannels(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class _Gate(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


class _AsImage(nn.Sequential):
    """Its layers see (tokens, channels) as a square with those channels."""

    def forward(self, x):
        side = round(x.shape[1] ** 0.5)
        return super().forward(x.mT.unflatten(2, (side, side))).flatten(2).mT


def _mobile_block(width, stride):
    spatial = nn.Conv2d(width, width, 3, stride, 1, groups=width, bias=False)
    squeeze = {"pool": nn.AdaptiveAvgPool2d(1), "fc1": nn.Conv2d(width, width // 4, 1), "relu": nn.ReLU()}
    block = nn.Sequential(
        nn.Sequential(spatial, _OnChannels(width), nn.Hardswish()),
        _named(_Gate, **squeeze, fc2=nn.Conv2d(width // 4, width, 1), share=nn.Hardsigmoid()),
        nn.Sequential(nn.Conv2d(width, width, 1, bias=False), _OnChannels(width)),
    )
    return _named(_Residual if stride == 1 else nn.Sequential, block=block)


class _Phi3V(nn.Module):
    """With its processor's scaling and cutting, as the authors' code describes them."""

    def __init__(self, n_in, width):
        super().__init__()
        self.glb_GN, self.sub_GN = (nn.Parameter(torch.zeros(*[1] * axes, 4 * n_in)) for axes in (2, 3))
        self.img_projection = nn.Sequential(nn.Linear(4 * n_in, width), nn.GELU(), nn.Linear(width, width))

    def _rows(self, tower, pixels):
        size = tower.config.image_size
        crops = pixels.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4)
        states = tower(crops.flatten(0, 1), output_hidden_states=True).hidden_states[-2][:, 1:]
        side = size // tower.config.patch_size // 2
        grid = states.reshape(*crops.shape[:2], side, 2, side, 2, -1).permute(0, 2, 1, 4, 3, 5, 6)
        grid = grid.reshape(len(crops) * side, crops.shape[1] * side, -1)
        return torch.cat([grid, self.sub_GN[0].expand(len(grid), 1, -1)], dim=1).flatten(0, 1)

    def forward(self, tower, image, settings):
        size, is_tall = tower.config.image_size, image.width < image.height
        image = image.transpose(Image.TRANSPOSE) if is_tall else image
        ratio, across = image.width / image.height, 1
        while (across + 1) * np.ceil((across + 1) / ratio) <= settings["num_crops"]:
            across += 1
        image = image.resize((across * size, int(across * size / ratio)), Image.BILINEAR)
        spare = -image.height % size
        image = ImageOps.expand(image, (0, spare // 2, 0, spare - spare // 2), "white")
        pixels = (np.array(image) / 255 - settings["image_mean"]) / settings["image_std"]
        pixels = torch.tensor(pixels).float().permute((2, 1, 0) if is_tall else (2, 0, 1))
        whole = nn.functional.interpolate(pixels[None], (size, size), mode="bicubic")[0]
        return self.img_projection(torch.cat([self._rows(tower, pixels), self.glb_GN[0], self._rows(tower, whole)]))


def projector(kind, n_in, width):
    if kind == "phi3v":
        return _Phi3V(n_in, width)
    first, second = nn.Linear(n_in, width), nn.Linear(width, width)
    if kind == "mlp2x_gelu_Norm":
        return nn.Sequential(first, nn.LayerNorm(width), nn.GELU(), second, nn.LayerNorm(width))
    if kind == "ldpnet":
        blocks = _AsImage(nn.Identity(), _mobile_block(width, 1), _mobile_block(width, 2))
        return _named(model=_named(mlp=nn.Sequential(nn.Identity(), first, nn.GELU(), second), mb_block=blocks))
    return _named(
        mlp=_named(mlp=nn.Sequential(first, nn.GELU(), second)),
        dwn=_AsImage(nn.AdaptiveAvgPool2d(12)),
        peg=_named(_AsImage, peg=_Residual(nn.Conv2d(width, width, 3, 1, 1, groups=width))),
    )
