import pytest

from pyllama.common.hub.choice import choose_gguf, choose_mtp_layer
from pyllama.common.hub.locate import local_model, parse_repository
from pyllama.errors import ArgumentError
from pyllama.files import cache_folder
from pyllama.ggml import GgmlType, GgufFile
from tests.support import commands, engine, hub_server, tiny, variants

FILES = [
    "README.md",
    "mmproj-Q4_K_M.gguf",
    "m-BF16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_K_M.gguf",
    "m.f16.gguf",
    "m-q8_0.gguf",
]
REPLY = ("-p", "hi", "-n", "8", "--temp", "0", "--ignore-eos")


@pytest.mark.parametrize(
    ("files", "quant", "expected"),
    [
        (FILES, None, "m-Q4_K_M.gguf"),
        (FILES, "Q8_0", "m-q8_0.gguf"),
        (FILES, "F16", "m.f16.gguf"),
        (FILES, "Q4_K", None),
        (FILES, "Q4_XS", None),
        (FILES[:4], None, "m-BF16.gguf"),
        (FILES[:4] + FILES[5:], None, "m-q8_0.gguf"),
        (FILES[:2], None, None),
        (
            ["Q6_K/m-Q6_K-00002-of-00002.gguf", "Q6_K/m-Q6_K-00001-of-00002.gguf"],
            "q6_k",
            "Q6_K/m-Q6_K-00001-of-00002.gguf",
        ),
    ],
)
def test_which_file_a_quant_names(files, quant, expected):
    assert choose_gguf(files, quant) == expected


LAYERS = ["mtp-m-BF16.gguf", "mtp-m-Q4_0.gguf", "mtp-m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf", "Q2_K/mtp-m-F16.gguf"]


@pytest.mark.parametrize(
    ("files", "model", "quant", "expected"),
    [
        (LAYERS, "m-Q4_K_M.gguf", "q4_k_m", "mtp-m-Q4_K_M.gguf"),
        (LAYERS, "m-IQ3_XS.gguf", None, "mtp-m-Q4_0.gguf"),
        (LAYERS, "m.f16.gguf", None, "mtp-m-BF16.gguf"),
        (LAYERS, "Q2_K/m-Q2_K.gguf", "Q2_K", "Q2_K/mtp-m-F16.gguf"),
        (LAYERS, "Q8_0/m-Q8_0-00001-of-00002.gguf", None, "mtp-m-Q8_0.gguf"),
        (LAYERS, None, None, "mtp-m-Q8_0.gguf"),
        (FILES + LAYERS[-1:], "m-Q4_K_M.gguf", None, None),
    ],
)
def test_which_mtp_layer_goes_with_a_model(files, model, quant, expected):
    assert choose_mtp_layer(files, model, quant) == expected


@pytest.mark.parametrize("text", ["", "../up", "a/b/c", "a/b:", "https://example.org/a/b", "a b"])
def test_what_is_no_repository_is_refused(text):
    with pytest.raises(ArgumentError, match="user/model"):
        parse_repository(text)


@pytest.fixture
def hub(tmp_path, tiny_path):
    checkpoint = {path.name: path.read_bytes() for path in tiny.write_checkpoint(tmp_path / "hf").iterdir()}
    padded = tiny_path.read_bytes() + bytes(5 << 20)  # large enough to show progress
    repositories = {
        "test/gguf": {"m-Q2_K.gguf": b"junk", "m-Q4_K_M.gguf": padded, "config.json": b"{}"},
        "test/original": checkpoint | {"pytorch_model.bin": b"unwanted", "onnx/model.safetensors": b"unwanted"},
        "test/split": {f"Q8_0/{path.name}": path.read_bytes() for path in engine.split(tiny_path, tmp_path / "m", 8)},
        "test/empty": {"README.md": b""},
    }
    (tmp_path / "cache").mkdir()
    (cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache/kernels").symlink_to(cache_folder() / "kernels")
    with hub_server.serve(repositories) as (address, fetched):
        caches = {"HF_HOME": tmp_path / "home", "HF_HUB_CACHE": tmp_path / "hub", "PYLLAMA_CACHE": tmp_path / "cache"}
        yield caches | {"HF_ENDPOINT": address, "HF_TOKEN": ""}, fetched, repositories


def test_a_gguf_repository_is_downloaded_once_and_then_works_without_the_hub(hub, tiny_path):
    variables, fetched, repositories = hub
    expected = commands.output("llama-cli", "-m", tiny_path, *REPLY)
    assert "not in the cache" in commands.refusal("llama-cli", "-hf", "test/gguf", "--offline", *REPLY, **variables)
    first = commands.run("llama-cli", "-hf", "test/gguf", *REPLY, **variables)
    assert first.stdout.decode() == expected
    assert b"Downloading m-Q4_K_M.gguf" in first.stderr
    assert commands.output("llama-cli", "-hf", "test/gguf", "-hff", "m-Q4_K_M.gguf", *REPLY, **variables) == expected
    repositories.clear()
    assert commands.output("llama-cli", "-hf", "test/gguf:q4_k_m", "--offline", *REPLY, **variables) == expected
    assert commands.output("llama-cli", "-hf", "test/gguf", *REPLY, **variables) == expected
    assert fetched == ["m-Q4_K_M.gguf"]


def test_a_safetensors_repository_is_converted_once(hub, tiny_path):
    variables, fetched, repositories = hub
    expected = commands.output("llama-cli", "-m", tiny_path, *REPLY)
    assert commands.output("llama-cli", "-hf", "test/original", *REPLY, **variables) == expected
    assert sorted(fetched) == ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    commands.output("llama-convert", "test/original", "--outtype", "f16", "-o", variables["PYLLAMA_CACHE"], **variables)
    assert GgufFile(variables["PYLLAMA_CACHE"] / "original-F16.gguf").tensors["output.weight"].type == GgmlType.F16
    repositories.clear()
    again = commands.run("llama-cli", "-hf", "test/original:q8_0", *REPLY, **variables)
    assert (again.stdout.decode(), again.stderr) == (expected, b"")


def test_every_shard_is_downloaded(hub, tiny_path):
    variables, fetched, repositories = hub
    expected = commands.output("llama-cli", "-m", tiny_path, *REPLY)
    assert commands.output("llama-cli", "-hf", "test/split", *REPLY, **variables) == expected
    assert fetched == list(repositories["test/split"])


def test_a_safetensors_repository_is_quantized_to_any_type(hub, tmp_path):
    variables = hub[0]
    commands.output("llama-cli", "-hf", "test/original:q4_k_m", *REPLY, **variables)
    commands.output("llama-quantize", "test/original", tmp_path / "out.gguf", "Q4_K_M", **variables)
    [cached] = (variables["PYLLAMA_CACHE"] / "models").iterdir()
    assert cached.read_bytes() == (tmp_path / "out.gguf").read_bytes()
    assert GgufFile(cached).tensors["blk.0.attn_q.weight"].type == GgmlType.Q5_0


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test/missing", "no repository test/missing"),
        ("test/gguf:Q6_K", "m-Q2_K.gguf, m-Q4_K_M.gguf"),
        ("test/original:Q9_Z", "cannot convert to Q9_Z"),
        ("test/empty", "neither a GGUF model"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, name, words):
    assert words in commands.refusal("llama-cli", "-hf", name, *REPLY, **hub[0])
    assert hub[1] == []


def test_a_folder_is_converted_again_only_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    first = local_model(tiny.write_checkpoint(tmp_path / "hf"))
    written = first.stat().st_ino
    assert local_model(tmp_path / "hf").stat().st_ino == written
    second = local_model(tiny.write_checkpoint(tmp_path / "hf", config={"rope_theta": 12345.0}))
    assert GgufFile(second).metadata["llama.rope.freq_base"] == 12345.0
    assert list(first.parent.iterdir()) == [second]


def test_a_folder_runs_with_no_writable_cache(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "file"))
    assert GgufFile(local_model(tiny.write_checkpoint(tmp_path / "hf"))).tensors
    assert "set PYLLAMA_CACHE" in caplog.text


def test_a_mtp_layer_in_a_file_of_its_own_is_fetched_only_to_draft_with(hub, tmp_path):
    variables, fetched, repositories = hub
    whole = variants.write(tmp_path, variants.Variant("qwen35"))
    names = GgufFile(whole).tensors
    layer, bare = (
        engine.rewrite(whole, tmp_path / f"{own}.gguf", tensors={n: None for n in names if ("blk.3." in n) != own})
        for own in (True, False)
    )
    repositories["test/apart"] = {"m-F32.gguf": bare.read_bytes(), "mtp-m-F32.gguf": layer.read_bytes()}
    plain = commands.output("llama-cli", "-hf", "test/apart", *REPLY, **variables)
    assert fetched == ["m-F32.gguf"]
    for model in (("-hf", "test/apart"), ("-m", bare, "-hfd", "test/apart", "--offline")):
        drafted = commands.run("llama-cli", *model, *REPLY, "--spec-type", "mtp", "--show-timings", **variables)
        assert (drafted.stdout.decode(), b"Drafts accepted" in drafted.stderr) == (plain, True)
    assert fetched == ["m-F32.gguf", "mtp-m-F32.gguf"]
