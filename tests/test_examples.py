import re

import pytest

from tests.support import commands

PRINTS = {
    "batch.py": r"(?s)France is Paris\n.*Japan is Tokyo\n.*Likelier: The cat sat on the mat",
    "chat.py": r'(?s)Paris.*\n\{"city": "Paris"\}\nget_weather \{"city": "Paris',
    "generate.py": r"^ Paris\.",
    "search.py": r"^The bakery",
    "tensor_graph.py": r" 0\.00(?!00)\d\d\n$",
}


@pytest.mark.parametrize("name", sorted(path.name for path in (commands.ROOT / "examples").glob("*.py")))
def test_an_example_runs(smol_path, name):
    assert re.search(PRINTS[name], commands.output("python", f"examples/{name}", smol_path))
