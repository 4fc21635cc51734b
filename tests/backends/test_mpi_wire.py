"""The parts of the MPI backend that need no MPI. tests/mpi has the rest."""

import json

import numpy as np
import pytest

import include_api as api
from pyllama.api.model import core_model
from pyllama.backends.mpi import graphs, wire
from pyllama.core.devices.fitting import Fitter
from pyllama.core.devices.placement import ALL_LAYERS, Offload
from pyllama.ggml import Graph, ops, placeholder
from pyllama.ggml.tensor import Op
from tests.support import commands, engine
from tests.support.fake_device import FakeDevice


def test_a_message_keeps_its_fields_and_arrays():
    arrays = [np.arange(3, dtype=np.uint8), np.arange(6, dtype=np.float32).reshape(2, 3).T, np.int32([7])]
    data = wire.pack(wire.WireMessage({"name": "é", "limit": float("inf"), "count": np.int64(3)}, arrays))
    fields, found = wire.unpack(data)
    assert (len(data) % wire.WORD, fields) == (0, {"name": "é", "limit": float("inf"), "count": 3})
    for one, other in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_a_message_cannot_hold_objects():
    with pytest.raises(KeyError):
        wire.unpack(wire.pack(wire.WireMessage({}, [np.int32([1, 2])])).replace(b"<i4", b"|O8"))


def test_every_op_of_the_ir_can_be_sent():
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    assert {kind for kind in family(Op) if kind.__module__.startswith("pyllama.ggml")} == {*graphs.known_ops().values()}
    graph = Graph([ops.affine(placeholder((2, 4), "x"), 0.1)])
    rebuilt = graphs.rebuild(json.loads(json.dumps(graphs.describe(graph, id))), id)
    assert (rebuilt.outputs[0].op, rebuilt.inputs[0].name) == (graph.outputs[0].op, "x")


@pytest.mark.parametrize(
    ("free", "shares", "expected"),
    [
        ((8000, 8001), (), [15, 15]),
        ((8001, 8000), (), [15, 15]),
        ((1000, 2000, 3000), (), [5, 10, 15]),
        ((129, 100), (), [15, 15]),  # rank 0 also has 29 MiB of embeddings
        ((10, 1000), (), [0, 30]),
        ((8000, 8000, 8000), (1, 0, 4), [6, 0, 24]),
    ],
)
def test_layers_follow_free_memory_or_shares(smol, free, shares, expected):
    sites = [None, *(FakeDevice(f"MPI{rank}") for rank in range(1, len(free)))]
    ranks = {site: mebibytes << 20 for site, mebibytes in zip(sites, free, strict=True)}
    placed = Fitter(core_model(smol), Offload(sites[1:], ALL_LAYERS, shares, ranks=ranks)).placement()
    assert placed.layers == [*(site for site, count in zip(sites, expected, strict=True) for _ in range(count)), None]
    assert "token_embd.weight" not in placed.tensors


@pytest.mark.parametrize("flags", [("-ngl", "0,99"), ("-dev", "none,auto")])
def test_llama_bench_does_not_report_devices_that_it_cannot_vary(flags):
    assert "a rank keeps its device" in commands.refusal_here("llama-bench", "--mpi", *flags)


def test_what_is_missing_is_named(tiny_path):
    with pytest.raises(api.ArgumentError, match="call llama_mpi_init"):
        engine.load(tiny_path, devices="MPI")
    source = "import sys; sys.modules['mpi4py'] = None; from pyllama_tools.cli.main import main; main(['--mpi'])"
    assert b"mpi4py is not installed; pyllama's [mpi] extra has it" in commands.script(source).stderr
