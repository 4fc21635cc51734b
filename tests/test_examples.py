import re

import pytest

from pyllama import Llama
from tests.support import commands, projectors
from tests.support.image_chats import user

PRINTS = {
    "batch.py": r"(?s)France is Paris\n.*Japan is Tokyo\n.*Likelier: The cat sat on the mat",
    "chat.py": r'(?s)Paris.*\n\{"city": "Paris"\}\nget_weather \{"city": "Paris',
    "generate.py": r"^ Paris\.",
    "search.py": r"^The bakery",
    "tensor_graph.py": r" 0\.00(?!00)\d\d\n$",
}


@pytest.mark.parametrize(
    "name", sorted({path.name for path in (commands.ROOT / "examples").glob("*.py")} - {"picture.py"})
)
def test_an_example_runs(smol_path, name):
    assert re.search(PRINTS[name], commands.output("python", f"examples/{name}", smol_path))


def test_the_image_example_answers_as_the_llama_class_does(tmp_path):
    model, projector = projectors.files(tmp_path, "idefics3")
    (image := projectors.image(131, 60)).save(path := tmp_path / "image.png")
    llm = Llama(model, mmproj_path=projector)
    reply = llm.create_chat_completion([user(image, "What is this?")], temperature=0, max_tokens=64)
    done = commands.run("python", "examples/picture.py", model, projector, path)
    assert done.stdout.decode(errors="replace").strip() == reply["choices"][0]["message"]["content"].strip() != ""
