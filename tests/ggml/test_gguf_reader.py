import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.errors import LlamaError, ModelFileError, OutOfMemoryError
from pyllama.ggml import GgufFile
from tests.support import damage, engine
from tests.support.fuzzing import accepts, refusable


def string(data):
    return struct.pack("<Q", len(data)) + data


def header(n_tensors=0, n_keys=0, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, n_tensors, n_keys)


def tensor_info(shape=(8,), type=0, offset=0, name=b"t"):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


def refusal(tmp_path, data):
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ModelFileError, match=r"bad\.gguf") as caught:
        GgufFile(tmp_path / "bad.gguf")
    return str(caught.value)


@pytest.mark.parametrize("use_mmap", [True, False])
def test_it_reads_what_the_gguf_package_writes(tmp_path, use_mmap):
    values = {"uint8": 200, "int8": -3, "uint16": 60000, "int16": -300, "uint32": 2**32 - 1, "int32": -(2**31)}
    values |= {"uint64": 2**63, "int64": -(2**62), "float32": 0.25, "float64": 0.1, "bool": True, "string": "é🦙"}
    matrix = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "test")
    writer.add_custom_alignment(128)
    for kind, value in values.items():
        getattr(writer, f"add_{kind}")(kind, value)
    writer.add_array("floats", [1.5, -2.0])
    writer.add_tensor("first", np.ones(3, np.float16))
    writer.add_tensor("second", matrix)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    file = GgufFile(tmp_path / "a.gguf", use_mmap=use_mmap)
    assert {kind: file.metadata[kind] for kind in values} == values
    assert file.metadata["floats"].tolist() == [1.5, -2.0]
    np.testing.assert_array_equal(file.tensors["second"].numpy(), matrix)


@given(
    st.lists(
        st.sampled_from(
            [b"", b"a", b"\0", b"x\0" * 4, b"\x01" + bytes(7), b"\xff\xc3", "é".encode(), b"b" * 255, b"c" * 256]
        )
    ),
    st.integers(0, 5000),
)
def test_arrays_of_strings_are_read_whatever_they_hold(tmp_path_factory, odd, n_plain):
    plain = [b"%d" % number for number in range(n_plain)]
    items = [*plain[:70], *odd, *plain[70:], *odd]
    array = struct.pack("<IIQ", 9, 8, len(items)) + b"".join(map(string, items))
    path = tmp_path_factory.mktemp("strings") / "a.gguf"
    path.write_bytes(header(n_keys=2) + string(b"list") + array + string(b"next") + struct.pack("<IB", 0, 7))
    assert dict(GgufFile(path).metadata) == {"list": [i.decode(errors="surrogateescape") for i in items], "next": 7}


@pytest.mark.parametrize("cut", ["empty", "header", "vocabulary", "half", "nearly whole"])
def test_a_cut_file_is_refused_with_both_sizes(tmp_path, smol_path, cut):
    whole = smol_path.stat().st_size
    size = {"empty": 0, "header": 20, "vocabulary": 400_000, "half": whole // 2, "nearly whole": whole - 64}[cut]
    with smol_path.open("rb") as file:
        message = refusal(tmp_path, file.read(size))
    assert f"has {size}" in message
    assert {"empty": "24", "header": "at least 24", "vocabulary": "at least"}.get(cut, f"{whole} bytes") in message


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (header(n_tensors=2**60), "cut short or damaged"),
        (header(n_keys=2**60), "cut short or damaged"),
        (header(n_keys=1) + struct.pack("<Q", 2**62), "cut short or damaged"),
        (header(n_keys=1) + string(b"k") + struct.pack("<IIQ", 9, 6, 2**61), "the value of k"),
        (header(n_keys=1) + string(b"k") + struct.pack("<IIQ", 9, 8, 2**61), "the value of k"),
        (header(n_keys=1) + string(b"k") + struct.pack("<IIQQ", 9, 8, 1, 2**63), "the value of k"),
        (header(n_keys=1) + string(b"k") + struct.pack("<IIQ", 9, 9, 1), "type 9"),
        (header(n_keys=2) + (string(b"k") + struct.pack("<IB", 0, 1)) * 2, "twice"),
        (header(n_keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 0), "general.alignment"),
        (header(n_keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 24), "power of two"),
        (header(1) + tensor_info(shape=(2**40, 2**40)), "cut short or damaged"),
        (header(1) + tensor_info(offset=2**63), "cut short or damaged"),
        (header(1) + tensor_info(offset=4), "multiple of 32"),
        (header(1) + tensor_info(shape=(1,) * 5), "5 axes"),
        (header(1) + tensor_info(shape=(0,)), "shape"),
        (header(1) + tensor_info(shape=(33,), type=2), "Q4_0"),
        (header(1) + tensor_info(type=4), "type 4"),
        (header(2) + tensor_info() * 2, "twice"),
        (header(2) + tensor_info(shape=(16,)) + tensor_info(offset=32, name=b"u"), "t and u overlap"),
        (b"tjgg\x03\0\0\0", "before GGUF"),
        (b"lmgg", "before GGUF"),
        (string(b'{"a": {}}'), "safetensors"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (header(version=1), "version 1"),
        (header(version=99), "version 99"),
        (struct.pack(">4sIQQ", b"GGUF", 3, 0, 0), "big-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(tmp_path, data, words):
    assert words in refusal(tmp_path, data + bytes(200))


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "none.gguf", tmp_path):
        with pytest.raises(ModelFileError, match=f"cannot open {path}"):
            GgufFile(path)


def test_running_out_of_memory_without_mmap_says_to_use_it(tiny_path, monkeypatch):
    monkeypatch.setattr(np, "fromfile", lambda *_, **__: np.empty(2**60, np.uint8))
    with pytest.raises(OutOfMemoryError, match="try it with mmap"):
        engine.load(tiny_path, use_mmap=False)


def test_version_2_loads(tmp_path, tiny_path):
    (tmp_path / "old.gguf").write_bytes(header(version=2)[:8] + tiny_path.read_bytes()[8:])
    np.testing.assert_array_equal(engine.logits_of(tmp_path / "old.gguf", [5, 6]), engine.logits_of(tiny_path, [5, 6]))


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (header(n_keys=2**20 + 1), "limit is 1048576 of each"),
        (header(n_tensors=2**20 + 1), "limit is 1048576 of each"),
        (header(n_keys=1) + string(b"k") + struct.pack("<IIQ", 9, 8, 2**24 + 1), "limit is 16777216"),
        (header(n_keys=1) + string(b"k") + struct.pack("<IQ", 8, 2**28), "limit is 268435456"),
        (header(n_keys=1) + string(b"k") + struct.pack("<IIQ", 9, 6, 2**26), "limit is 268435456"),
    ],
    ids=["keys", "tensors", "strings", "a string", "numbers"],
)
def test_what_passes_a_limit_is_refused_before_it_is_read(tmp_path, start, words):
    with (tmp_path / "large.gguf").open("wb") as file:
        file.write(start)
        file.truncate(2**28 + 1000)
    tracemalloc.start()
    try:
        with pytest.raises(ModelFileError, match=words):
            GgufFile(tmp_path / "large.gguf")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@accepts(0.05)
@settings(max_examples=150)
@given(damage.to_bytes)
def test_a_damaged_model_runs_or_is_refused(tiny_path, edit):
    header_bytes = tiny_path.stat().st_size - sum(tensor.nbytes for tensor in GgufFile(tiny_path).tensors.values())
    path = damage.replace(tiny_path.with_name("damaged.gguf"), edit(tiny_path.read_bytes(), header_bytes))
    with refusable(LlamaError):
        model = engine.load(path)
        tokens = engine.api.llama_tokenize(engine.api.llama_model_get_vocab(model), "the one é", True, True)
        assert np.isfinite(engine.decode_all(engine.context(model, n_ctx=64), [5, *tokens])).all()
