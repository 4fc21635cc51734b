"""The projectors that transformers lacks, from PyTorch's layers, with the tensor names of their checkpoints."""

from collections import OrderedDict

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


def projector(kind, n_in, width):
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
