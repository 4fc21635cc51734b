"""ARWKV and QRWKV7: a transformer with RWKV 7's time mix, which may lack its gate and its norm."""

from pyllama.core.layers.rwkv import DistilledRwkv
from pyllama.core.weights import Vector, Weights
from pyllama.models.rwkv7 import Rwkv7


class Arwkv7(DistilledRwkv, Rwkv7):
    name = "arwkv7"

    def layer_weights(self, layer: int) -> Weights:
        norm = Vector(self.hparams.n_embd, bias=True, optional=True)
        return self.around(super().layer_weights(layer)) | {"time_mix_ln": norm}
