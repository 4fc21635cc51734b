"""A one-layer Llama in plain NumPy. Its keys and values depend only on a cell's own token and position."""

import numpy as np

from tests.support import engine, tiny

SIZES = {"num_hidden_layers": 1, "head_dim": 64}
_CONFIG = tiny.CONFIGS["llama"] | SIZES
_WEIGHTS = {
    name.removeprefix("model.").removeprefix("layers.0.").removesuffix(".weight"): values.astype(np.float64)
    for name, values in tiny.weights(_CONFIG).items()
}


def gguf(folder, name="llama"):
    return engine.tiny_gguf(folder, name, sizes=SIZES)


def _norm(x, name):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + _CONFIG["rms_norm_eps"]) * _WEIGHTS[name]


def last_logits(tokens, positions):
    """Of the last token, which sees them all."""
    w, width = _WEIGHTS, SIZES["head_dim"]
    x = w["embed_tokens"][list(tokens)]
    normed = _norm(x, "input_layernorm")
    q, k, v = ((normed @ w[f"self_attn.{part}_proj"].T).reshape(len(x), -1, width) for part in "qkv")
    turns = np.exp(1j * np.outer(positions, _CONFIG["rope_theta"] ** (-np.arange(0, width, 2) / width)))[:, None]
    q, k = ((each[..., : width // 2] + 1j * each[..., width // 2 :]) * turns for each in (q, k))
    scores = np.einsum("hgd,chd->hgc", q[-1].reshape(k.shape[1], -1, width // 2), k.conj()).real / np.sqrt(width)
    weights = np.exp(engine.log_softmax(scores))
    x = x[-1] + w["self_attn.o_proj"] @ np.einsum("hgc,chd->hgd", weights, v).ravel()
    gate, up = (w[f"mlp.{part}_proj"] @ _norm(x, "post_attention_layernorm") for part in ("gate", "up"))
    x = x + w["mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * up)
    return w["lm_head"] @ _norm(x, "norm")
