"""The tiny Llama's weights, run as models that keep windows or recurrent states in place of their whole past."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from pyllama.ggml import constant
from pyllama.ggml.ops.scan_ops import causal_conv
from pyllama.models.llama import Llama
from tests.support import engine

WINDOW = 70
_TAPS = np.random.RandomState(0).standard_normal((64, 4)).astype(np.float32)


class Windowed(Llama):
    layer_windows = (WINDOW, 0)  # by layer; None for a layer that does not attend
    convolves = False

    def attention(self, layer):
        window = self.layer_windows[layer]
        return None if window is None else replace(self.full_attention(layer), window=window)

    def states(self, layer):
        return {"conv": (3, 64)} if self.convolves else {}

    def block(self, g, w, x):
        if self.convolves:
            x = x + g.carried(causal_conv(g.norm(x, w.attn_norm), constant(_TAPS), None, g.state("conv"), g.flow))
        if self.layer_windows[g.layer] is None:
            return x + g.gated_ffn(w, g.norm(x, w.ffn_norm), act="silu")
        return super().block(g, w, x)


class TwoWindows(Windowed):
    layer_windows = (9, WINDOW)


class Recurrent(Windowed):
    layer_windows, convolves = (None, None), True


class Hybrid(Recurrent):
    layer_windows = (None, 0)


class WindowedHybrid(Recurrent):
    layer_windows = (WINDOW, 0)


KINDS = {kind.__name__: kind for kind in (Windowed, TwoWindows, Recurrent, Hybrid, WindowedHybrid)}
ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1}


def load(tiny_path, kind):
    with patch("pyllama.runtime.model.find_architecture", lambda _: KINDS[kind]):
        return engine.load(tiny_path)


def text(seed, length):
    return np.random.RandomState(seed).randint(3, 259, length).tolist()
