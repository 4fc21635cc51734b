"""Kimi K3.1: Kimi K3, with an indexer that makes its latent attention sparse."""

from pyllama.core.layers.sparse_kda import SparseKdaTransformer
from pyllama.models.kimi_k3 import KimiK3


class KimiK31(SparseKdaTransformer, KimiK3):
    name = "kimi-k31"
    indexer_epsilon = 1e-5
