"""A model whose file is changed while it is in use gives its old logits, or an error that names the file."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import include_api as api
from pyllama.backends.cpu.pool import Pool
from pyllama.ggml import GgmlType, GgufFile
from tests.support import commands, engine
from tests.support.engine import context, decode_all
from tests.support.server import serving
from tests.support.tiny import TOKENS

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file be replaced")

CHANGED = r"served\.gguf was changed or cut"


def overwrite(path):
    """With weights that are still numbers, so that nothing else gives the change away."""
    data = np.fromfile(path, np.uint8)
    for tensor in GgufFile(path).tensors.values():
        data[tensor.storage._start :][: tensor.nbytes].view(np.float32)[:] *= -1
    with path.open("r+b") as file:
        file.write(data.data)


def overwrite_and_put_the_time_back(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(path):
    os.truncate(path, 100)


def rename_another_over(path):
    overwrite(other := Path(shutil.copy(path, path.with_name("other"))))
    other.replace(path)


WRITES = [overwrite, overwrite_and_put_the_time_back, cut]
HARMLESS = {
    "replaced": rename_another_over,
    "deleted": Path.unlink,
    "renamed": lambda path: path.rename(path.with_name("old")),
    "linked": lambda path: os.link(path, path.with_name("link")),
    "chmod": lambda path: path.chmod(0o400),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return engine.tiny_gguf(tmp_path_factory.mktemp("original"), type=GgmlType.F32)


@pytest.fixture(scope="module")
def expected(original):
    return engine.logits_of(original, TOKENS[:8])


@pytest.fixture
def path(original, tmp_path):
    return Path(shutil.copy(original, tmp_path / "served.gguf"))


@pytest.mark.parametrize("repack", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_the_midst_of_a_decode_fails_it_and_leaves_no_cell(path, monkeypatch, write, repack):
    model = engine.load(path, use_extra_bufts=repack)
    ctx, run = context(model), Pool.run
    decode_all(ctx, TOKENS[:4])
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "run", lambda pool, plan: (write(path), run(pool, plan)))
        with pytest.raises(api.ModelFileError, match=CHANGED):
            decode_all(ctx, TOKENS[4:8])
    assert api.llama_memory_seq_pos_max(api.llama_get_memory(ctx), 0) == 3
    for use in (
        lambda: decode_all(context(model), TOKENS[:4]),
        lambda: api.llama_state_get_data(ctx),
        lambda: api.llama_model_save_to_file(model, path.with_name("copy.gguf")),
    ):
        with pytest.raises(api.ModelFileError, match=CHANGED):
            use()


@pytest.mark.parametrize("write", WRITES)
def test_weights_in_memory_outlive_a_write_and_so_does_their_state(original, path, expected, write):
    ctx, other = context(engine.load(path, use_mmap=False)), context(engine.load(original))
    write(path)
    np.testing.assert_array_equal(decode_all(ctx, TOKENS[:4]), expected[:4])
    api.llama_state_set_data(other, api.llama_state_get_data(ctx))
    np.testing.assert_array_equal(decode_all(other, TOKENS[4:8]), expected[4:])


@pytest.mark.parametrize("change", HARMLESS)
def test_what_leaves_the_bytes_alone_leaves_the_logits(path, expected, change):
    ctx = context(engine.load(path, use_extra_bufts=False))
    HARMLESS[change](path)
    np.testing.assert_array_equal(decode_all(ctx, TOKENS[:8]), expected)


def load_while(change, path, **params):
    pending = [change]

    def progress(*_):
        while pending:
            pending.pop()(path)
        return True

    return engine.load(path, progress_callback=progress, **params)


@pytest.mark.parametrize("use_mmap", [True, False])
def test_a_file_that_is_replaced_while_it_loads_gives_the_old_model(path, expected, use_mmap):
    model = load_while(rename_another_over, path, use_mmap=use_mmap)
    np.testing.assert_array_equal(decode_all(context(model), TOKENS[:8]), expected)


@pytest.mark.parametrize("use_mmap", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_while_it_loads_is_refused(path, write, use_mmap):
    with pytest.raises(api.ModelFileError, match=CHANGED):
        load_while(write, path, use_mmap=use_mmap)


def test_a_later_shard_is_named(path, tmp_path):
    shards = engine.split(path, str(tmp_path / "part"), 8)
    ctx = context(engine.load(shards[0], use_extra_bufts=False))
    cut(shards[1])
    with pytest.raises(api.ModelFileError, match=f"{shards[1].name} was changed"):
        decode_all(ctx, TOKENS[:4])


def test_numpy_survives_reading_a_cut_file(path):
    tensor = GgufFile(path).tensors["output.weight"]
    values = tensor.numpy()
    cut(path)
    assert not values.any()
    with pytest.raises(api.ModelFileError, match=CHANGED):
        tensor.storage.release()


def test_a_bus_error_elsewhere_still_ends_the_process(path):
    source = """
import faulthandler, mmap, resource, sys
from pyllama.ggml import GgufFile
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
first = GgufFile(sys.argv[1])
faulthandler.enable()
second = GgufFile(sys.argv[1])
with open(sys.argv[1], "r+b") as file:
    own = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
own[5000]
"""
    done = subprocess.run([sys.executable, "-c", source, path], capture_output=True, cwd=commands.ROOT, check=False)
    assert (done.returncode, b"Bus error" in done.stderr) == (-signal.SIGBUS, True)


def test_the_server_names_the_file_and_stays_alive(path):
    with serving("-m", path, "-c", 64) as server:
        server.post("/completion", prompt=TOKENS[:8], n_predict=2)
        cut(path)
        for _ in range(2):
            error = server.refusal("/completion", 500, prompt=TOKENS[:8], n_predict=2)
            assert "served.gguf was changed or cut" in error["message"]
        assert "served.gguf was changed or cut" in server.log
        assert server.http.get("/health").status_code == 503


def test_the_server_names_a_draft_models_file(original, path):
    with serving("-m", original, "-md", path, "-c", 64) as server:
        request = {"prompt": TOKENS[:8], "n_predict": 16, "temperature": 0, "ignore_eos": True, "return_tokens": True}
        before = server.post("/completion", **request)["tokens"]
        cut(path)
        for _ in range(2):
            response = server.http.post("/completion", json=request)
            assert "served.gguf was changed or cut" in response.text or response.json()["tokens"] == before
