"""The outside package that the first release's docs/adding-a-model.md showed, which must keep working."""

from pyllama.core.architecture import Architecture
from pyllama.core.layers.standard import attention_weights, embedding_weights, require_setting, standard_keys_from_hf
from pyllama.core.weights import Matrix, Vector


class Arcee(Architecture):
    name = "arcee"  # general.architecture, and the prefix of its keys
    hf_classes = ("ArceeForCausalLM",)
    rope_style = "interleaved"

    def model_weights(self):
        return embedding_weights(self.hparams)

    def layer_weights(self, layer):
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention_weights(hp, hf="self_attn", interleave=True),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            "ffn_up": Matrix(hp.n_ff, hp.n_embd, hf="mlp.up_proj"),
            "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf="mlp.down_proj"),
        }

    def block(self, g, w, x):
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        x = x + g.linear(g.attend(g.rope(q), g.rope(k), v), w.attn_output)
        return x + g.ffn(w, g.norm(x, w.ffn_norm), act="relu_squared")

    @classmethod
    def keys_from_hf(cls, config):
        require_setting(config, "hidden_act", "relu2")
        return standard_keys_from_hf(config)
