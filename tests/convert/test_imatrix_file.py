import struct

import gguf
import numpy as np
import pytest
from hypothesis import given

from pyllama.common.evaluation.imatrix import layer_statistics, weight_statistics
from pyllama.convert.quantize.imatrix_file import (
    Importance,
    ImportanceMatrix,
    read_importance,
    write_importance,
    write_importance_dat,
)
from pyllama.errors import ModelFileError
from tests.support import damage
from tests.support.fuzzing import accepts, refusable


def entry(sums, counts):
    return Importance(np.array(sums, np.float32), np.array(counts, np.int64))


MATRIX = ImportanceMatrix(
    {"b.weight": entry([[8, 16], [0, 0], [3, 9]], [8, 0, 3]), "a.weight": entry([[4, 8, 2]], [8])}, ["x", "é.txt"], 2, 4
)
MEANS = {"a.weight": [0.5, 1, 0.25], "b.weight": [1, 2, 1, 1, 1, 3]}
DAT_ENTRIES = (
    struct.pack("<i", 2)
    + struct.pack("<i8sii3f", 8, b"a.weight", 2, 3, 1, 2, 0.5)
    + struct.pack("<i8sii6f", 8, b"b.weight", 2, 6, 2, 4, 2, 2, 2, 6)
)
DAT = DAT_ENTRIES + struct.pack("<ii6s", 2, 6, "é.txt".encode())


def means(matrix):
    return {name: values.tolist() for name, values in matrix.means().items()}


def foreign_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["text"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 4)
    for name, values in tensors.items():
        writer.add_tensor(name, np.array(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_an_unused_expert_has_means_of_one():
    assert means(MATRIX) == MEANS
    assert {values.dtype for values in MATRIX.means().values()} == {np.dtype(np.float32)}


def test_the_gguf_form_has_llama_cpps_keys_and_tensors(tmp_path):
    write_importance(tmp_path / "m.gguf", MATRIX)
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    assert {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF")} == {
        "general.type": "imatrix",
        "imatrix.datasets": ["x", "é.txt"],
        "imatrix.chunk_count": 2,
        "imatrix.chunk_size": 4,
    }
    assert {tensor.name: tensor.data.tolist() for tensor in reader.tensors} == {
        "a.weight.in_sum2": [[4, 8, 2]],
        "a.weight.counts": [[8]],
        "b.weight.in_sum2": [[8, 16], [0, 0], [3, 9]],
        "b.weight.counts": [[8], [0], [3]],
    }
    again = read_importance(tmp_path / "m.gguf")
    assert (means(again), again.datasets, again.chunk_count, again.chunk_size) == (MEANS, ["x", "é.txt"], 2, 4)


def test_flat_tensors_are_read_and_those_of_later_releases_are_passed_over(tmp_path):
    tensors = {"w.in_sum2": [4, 8], "w.counts": [4], "w.in_sum": [1, 1], "w.stats": [0]}
    assert means(read_importance(foreign_gguf(tmp_path / "m.gguf", tensors))) == {"w": [1, 2]}


def test_the_old_form_is_written_byte_for_byte(tmp_path):
    write_importance_dat(tmp_path / "m.dat", MATRIX)
    assert (tmp_path / "m.dat").read_bytes() == DAT


@pytest.mark.parametrize(("data", "datasets", "chunks"), [(DAT, ["é.txt"], 2), (DAT_ENTRIES, [], 0)])
def test_the_old_form_is_read_with_or_without_its_ending(tmp_path, data, datasets, chunks):
    (tmp_path / "m.dat").write_bytes(data)
    matrix = read_importance(tmp_path / "m.dat")
    assert (means(matrix), matrix.datasets, matrix.chunk_count) == (MEANS, datasets, chunks)
    assert matrix.entries["a.weight"].counts.tolist() == [2 * 512]


def test_merging_adds_sums_and_counts(tmp_path):
    (tmp_path / "m.dat").write_bytes(DAT)
    extra = ImportanceMatrix({"c.weight": entry([[5]], [1])}, [], 0, 1)
    merged = MATRIX.merged(read_importance(tmp_path / "m.dat", chunk_size=4)).merged(extra)
    assert merged.entries["b.weight"].sums.tolist() == [[16, 32], [8, 8], [11, 33]]
    assert merged.entries["b.weight"].counts.tolist() == [16, 8, 11]
    assert means(merged)["c.weight"] == [5]
    assert (merged.datasets, merged.chunk_count, merged.chunk_size) == (["x", "é.txt", "é.txt"], 4, 4)
    with pytest.raises(ModelFileError, match=r"different models: a.weight has shape \(1, 3\) in one and \(1, 2\)"):
        MATRIX.merged(ImportanceMatrix({"a.weight": entry([[1, 1]], [1])}, [], 0, 4))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    write_importance(tmp_path / "m.gguf", MATRIX)
    whole = (tmp_path / "m.gguf").read_bytes().rstrip(b"\0")
    cuts = [whole[:size] for size in range(0, len(whole), 7)] + [DAT[:size] for size in range(len(DAT))]
    for at, data in enumerate(cuts):
        if data not in (DAT_ENTRIES, DAT[: len(DAT_ENTRIES) + 4]):  # where the files of early releases end
            (tmp_path / str(at)).write_bytes(data)
            with pytest.raises(ModelFileError, match=r"cut short|empty"):
                read_importance(tmp_path / str(at))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<html>Not found</html>", "no importance matrix"),
        (struct.pack("<ii", 1, 2**31 - 1), "the length of a weight's name would be 2147483647"),
        (struct.pack("<ii1sii", 1, 1, b"w", 1, 2**31 - 1), "8589934605 bytes to hold the values of 'w', but has 17"),
        (struct.pack("<ii1siif", 1, 1, b"w", -3, 1, 0), "the count of 'w' would be -3"),
        (struct.pack("<i", 2) + 2 * struct.pack("<i1siif", 1, b"w", 1, 1, 0), "'w' appears twice"),
    ],
)
def test_damage_to_the_old_form_is_named(tmp_path, data, cause):
    (tmp_path / "m.dat").write_bytes(data)
    with pytest.raises(ModelFileError, match=cause):
        read_importance(tmp_path / "m.dat")


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({}, "no entries"),
        ({"w.in_sum2": [1]}, "w.counts is missing"),
        ({"w.in_sum2": [1, 2, 3], "w.counts": [1, 1]}, "sums that divide among"),
        ({"w.in_sum2": [1], "w.counts": [np.nan]}, "w has a count of nan"),
        ({"w.in_sum2": [1], "w.counts": [-1]}, "w has a count of -1"),
        ({"w.in_sum2": [1], "w.counts": [1e30]}, r"w has a count of 1e\+30"),
    ],
)
def test_damage_to_the_gguf_form_is_named(tmp_path, tensors, cause):
    with pytest.raises(ModelFileError, match=cause):
        read_importance(foreign_gguf(tmp_path / "m.gguf", tensors))


def test_a_model_a_folder_and_a_missing_file_are_named(tiny_path, tmp_path):
    for path, cause in ((tiny_path, "a model, not an importance"), (tmp_path, "cannot open"), ("nope", "No such file")):
        with pytest.raises(ModelFileError, match=cause):
            read_importance(path)


@pytest.fixture(scope="module", params=[write_importance, write_importance_dat])
def sound_file(request, tmp_path_factory):
    entries = {f"blk.{layer}.{name}": one for layer in (0, 1) for name, one in MATRIX.entries.items()}
    request.param(path := tmp_path_factory.mktemp("importance") / "sound", ImportanceMatrix(entries, ["x"], 2, 4))
    return path


@pytest.mark.filterwarnings("error::RuntimeWarning")
@accepts(0.1)
@given(damage.to_bytes)
def test_a_damaged_file_is_refused_or_serves_every_use(sound_file, edit):
    path = damage.replace(sound_file.with_name("damaged"), edit(sound_file.read_bytes()))
    with refusable(ModelFileError):
        matrix = read_importance(path)
        assert all(values.size for values in matrix.means().values())
        for write in (write_importance_dat, write_importance):
            write(path.with_name("again"), matrix.merged(matrix))
        assert read_importance(path.with_name("again")).entries.keys() == matrix.entries.keys()
        layer_statistics(weight_statistics(matrix))
