from tests.support import commands


def test_generate(smol_path):
    assert commands.output("python", "examples/generate.py", smol_path).startswith(" Paris.")


def test_tensor_graph():
    assert 0 < float(commands.output("python", "examples/tensor_graph.py").split()[-1]) < 0.01
