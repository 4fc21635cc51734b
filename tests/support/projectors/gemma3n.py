from tests.support import architectures
from tests.support.projectors import FIRST_ADDED, Case, gemma4

TOKENS = ("<start_of_image>", "<end_of_image>", "<image_soft_token>")
_OWN = architectures.CASES["gemma3n"]
_TEXT = {key: value for key, value in _OWN.config.items() if key != "architectures"}
_EAR = {"conf_num_hidden_layers": 1, "conf_num_attention_heads": 2, "input_feat_size": 8, "hidden_size": 16}


def _conv(name, norm, rows, channels, size=1):
    return {f"{name}.weight": (rows, channels, size, size)} | ({f"{norm}.weight": (rows,)} if norm else {})


def _edge(width, rows):
    return _conv("conv_exp", "bn1", 2 * rows, width, 3) | _conv("conv_pwl", "bn2", rows, 2 * rows)


def _inverted(width, rows, start=0, middle=0):
    shapes = _conv("pw_exp.conv", "pw_exp.bn", 64, width) | _conv("pw_proj.conv", "pw_proj.bn", rows, 64)
    shapes |= _conv("dw_start.conv", "dw_start.bn", width, 1, start) if start else {}
    return shapes | (_conv("dw_mid.conv", "dw_mid.bn", 64, 1, middle) if middle else {})


def _attention(width, halves):
    shapes = _conv("attn.query.proj", "", 64, width) | _conv("attn.output.proj", "", width, 64)
    for part in ("attn.key", "attn.value"):
        shapes |= _conv(f"{part}.proj", "", 16, width)
        shapes |= _conv(f"{part}.down_conv", f"{part}.norm", width, 1, 3) if halves else {}
    return shapes | {"norm.weight": (width,)}


def _scaled(width, *blocks):
    return [block | {"layer_scale.gamma": (width,)} for block in blocks]


def _shapes():
    """MobileNet V5 with each kind of block once, under timm's names."""
    stages = (
        [_edge(8, 16), _edge(16, 16)],
        _scaled(16, _inverted(16, 16, 3, 5), _inverted(16, 16, 5)),
        _scaled(32, _inverted(16, 32, middle=5), _attention(32, halves=True), _inverted(32, 32)),
        _scaled(64, _inverted(32, 64, middle=3), _attention(64, halves=False)),
    )
    tower = _conv("conv_stem.conv", "conv_stem.bn", 8, 3, 3) | {"conv_stem.conv.bias": (8,), "msfa.norm.weight": (64,)}
    tower |= {f"msfa.ffn.{name}": shape for name, shape in _inverted(96, 64).items()}
    for stage, blocks in enumerate(stages):
        tower |= {f"blocks.{stage}.{at}.{name}": block[name] for at, block in enumerate(blocks) for name in block}
    embedder = {"embedding": (2, 64), "embedding_projection": (64, 64)}
    embedder |= {"hard_embedding_norm": (64,), "soft_embedding_norm": (64,)}
    shapes = {f"model.vision_tower.timm_model.{name}": shape for name, shape in tower.items()}
    return shapes | {f"model.embed_vision.{name}.weight": shape for name, shape in embedder.items()}


def _edit(tensors):
    """Kernels with a larger middle, and scales near one: layers that are all noise magnify F16's rounding."""
    _OWN.edit(tensors)
    for name, values in tensors.items():
        if name.endswith("gamma"):
            values += 1
        elif values.ndim == 4 and values.shape[1] == 1:
            values[:, :, values.shape[2] // 2, values.shape[3] // 2] += 1


CASES = {
    "gemma3n": Case(
        {"architectures": ["Gemma3nForConditionalGeneration"], "model_type": "gemma3n", "eoi_token_id": FIRST_ADDED + 1}
        | {"text_config": _TEXT | {"vocab_size": FIRST_ADDED + len(TOKENS)}, "audio_config": _EAR}
        | {"vision_config": {"hidden_size": 64, "vocab_offset": FIRST_ADDED + 1, "vocab_size": 2}},
        {"size": {"height": 512, "width": 512}},  # the least that is pooled
        size=(512, 512),
        plain_size=(512, 512),
        tokens=TOKENS,
        edit=_edit,
        own_shapes=_shapes(),
        unlike_converter={r".*\.gamma": "the converter gives it one axis, which llama.cpp cannot multiply by"}
        | gemma4.WITH_AUDIO,
        marks=(256,),
    )
}
