import pytest
from pyllama_tools.flags.adapters import add_adapter_flags, apply_adapters
from pyllama_tools.flags.parser import Parser

import include_api as api
from pyllama.api.context import core_context
from tests.support import engine, tiny_adapters


def parsed(*words):
    parser = Parser("tool", "")
    add_adapter_flags(parser.add_argument_group())
    return parser.parse(list(map(str, words)))


def fingerprint(model, *words):
    ctx = engine.context(model)
    apply_adapters(parsed(*words), core_context(ctx))
    return core_context(ctx).adapter_fingerprint


def test_the_flags_take_llama_cpps_forms():
    args = parsed("--lora", 'a,"b,c"', "--lora-scaled", r"C:\d:-0.5,e:2", "--control-vector-layer-range", "-1", 7)
    assert args.loras == [("a", 1), ("b,c", 1), (r"C:\d", -0.5), ("e", 2)]
    assert (args.vectors, args.control_vector_layer_range) == ([], [-1, 7])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lora-scaled", "a"], "FILE:SCALE"),
        (["--control-vector-scaled", "a:nan"], "FILE:SCALE"),
        (["--lora", "a,"], "file names"),
        (["--control-vector-layer-range", "1"], "needs 2 values"),
        (["--control-vector-layer-range", "1", "--lora"], "invalid int value: '--lora'"),
    ],
)
def test_a_wrong_form_is_refused(words, message, capsys):
    with pytest.raises(SystemExit):
        parsed(*words)
    assert message in capsys.readouterr().err


def test_the_flags_set_what_the_api_sets(tiny_model, tiny_path, tmp_path):
    lora, rows = tiny_adapters.lora_gguf(tmp_path, tiny_path), [tiny_adapters.directions(1, seed) for seed in (0, 1)]
    one, two = (tiny_adapters.write_control_vector(tmp_path / f"{at}.gguf", own) for at, own in enumerate(rows))
    ctx = engine.context(tiny_model)
    api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(tiny_model, lora)], [0.5])
    api.llama_set_adapter_cvec(ctx, rows[0] - 2 * rows[1], 64, 1, 1)
    words = ("--lora-scaled", f"{lora}:0.5", "--control-vector", one, "--control-vector-scaled", f"{two}:-2")
    assert fingerprint(tiny_model, *words) == core_context(ctx).adapter_fingerprint
    assert fingerprint(tiny_model) == b""


def test_a_wrong_control_vector_or_range_is_refused(tiny_model, tiny_path, tmp_path):
    def written(name, rows, first=1):
        return tiny_adapters.write_control_vector(tmp_path / name, rows, first)

    rows = tiny_adapters.directions(1)
    for words, message in [
        (["--control-vector", tiny_path], "not a control vector"),
        (["--control-vector", written("zero", rows, 0)], "direction.0"),
        (["--control-vector", written("deep", rows, 3)], "directions 1 to 2"),
        (["--control-vector", written("narrow", rows[:, :32])], "64 wide"),
        (["--control-vector", written("good", rows), "--control-vector-layer-range", 2, 1], "layers 2 to 1"),
        (["--control-vector-layer-range", 1, 1], "needs a control vector"),
        (["--lora", tmp_path / "good"], "a control vector, not a LoRA"),
    ]:
        with pytest.raises(api.LlamaError, match=message):
            fingerprint(tiny_model, *words)
