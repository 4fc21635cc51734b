"""PLaMo-13B: attention and a gated feed-forward side by side, behind one norm."""

from pyllama.core.layers.classic import ParallelResidual
from pyllama.core.weights import Weights


class Plamo(ParallelResidual):
    name = "plamo"
    rope_style = "halves"

    def layer_weights(self, layer: int) -> Weights:
        return {name: weight for name, weight in super().layer_weights(layer).items() if name != "ffn_norm"}
