"""Images in llama-cli and llama-completion."""

import shlex
import sys

import pytest

from pyllama import Llama
from tests.support import commands, projectors
from tests.support.image_chats import user
from tests.tools.test_cli_terminal import leave, reply, say, start
from tools.cli.images import pasted_paths

ONE, TWO = projectors.image(131, 60), projectors.image(40, 40)
GREEDY = ("--temp", "0", "-n", "10")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    ONE.save(folder / "it's one.png")
    TWO.save(folder / "two.png")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    path, projector = projectors.files(folder, "idefics3")
    return "-m", path, "--mmproj", projector


def test_images_go_before_the_message_and_show_progress(folder, model):
    llm = Llama(model[1], mmproj_path=model[3])
    expected = llm.create_chat_completion([user(ONE, TWO, "Hi")], temperature=0, max_tokens=10)["choices"][0]["message"]
    one, two = folder / "it's one.png", folder / "two.png"
    for images in (("--image", one, "--image", two), ("--image", f"{one},{two}")):
        done = commands.run("llama-cli", *model, *images, "-p", "Hi", *GREEDY, "--verbose-prompt")
        assert done.stdout.decode() == expected["content"] + "\n"
        assert b"Encoding images: 0%" in done.stderr
        assert done.stderr.count(b"4 tokens of an image") == 17


def test_raw_text_has_the_image_at_its_marker_and_a_prompt_cache_stops_there(folder, model, tmp_path):
    arguments = (*model, "--image", folder / "two.png", "--no-display-prompt", "--repeat-penalty", "2", *GREEDY, "-p")
    expected = commands.output_here("llama-completion", *arguments, "Look: <__media__>")
    assert expected != commands.output_here("llama-completion", *arguments, "Look: ")
    cache = ("--prompt-cache", tmp_path / "cache", "--prompt-cache-all")
    for _ in range(2):
        assert commands.output_here("llama-completion", *arguments, "Look: <__media__>", *cache) == expected
    assert (tmp_path / "cache").stat().st_size


def test_refusals_are_one_line(folder, model):
    image = ("-p", "Hi", "--image", folder / "two.png")
    assert "--image needs a vision projector" in commands.refusal_here("llama-cli", *model[:2], *image)
    assert "missing.png" in commands.refusal_here("llama-cli", *model, *image, "--image", folder / "missing.png")
    assert "an empty name" in commands.refusal_here("llama-cli", *model, *image, "--image", "")
    assert "tokens, but the context holds 64" in commands.refusal_here("llama-cli", *model, *image, "-c", "64")


def test_a_run_without_images_imports_nothing_for_them(model):
    source = """
        import sys
        from tools.cli.main import main
        main(["-m", sys.argv[1], "-p", "Hi", "-n", "0"])
        print([one for one in sys.modules if one.startswith(("PIL", "pyllama.core.vision", "pyllama.models.vision"))])
    """
    assert commands.script(source, model[1]).stdout.split() == [b"[]"]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX quoting")
def test_paths_are_taken_as_terminals_paste_them(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    path, two = str(file := folder / "it's one.png"), str(folder / "two.png")
    escaped = path.replace(" ", "\\ ").replace("'", "\\'")
    for text in (path, shlex.quote(path), f'"{path}"', escaped, file.as_uri(), "~/it's one.png"):
        assert pasted_paths(text) == [path]
    assert pasted_paths(f"{escaped} {two}") == [path, two]
    assert pasted_paths("no such.png") == ["no such.png"]


@pytest.mark.skipif(sys.platform == "win32", reason="no pseudo-terminals")
def test_a_chat_takes_images_and_survives_a_bad_one(folder, model, tmp_path):
    ONE.save(path := tmp_path / "a b.png")
    terminal = start(*model, "-n", "4", "--ignore-eos", "--verbose-prompt")
    say(terminal, "/image missing.png\r")
    terminal.expect("error: cannot read the image missing.png")
    say(terminal, f"/image '{path}'\r")
    terminal.expect("Added")
    path.unlink()
    for keys, chunks in (("What?", 7), ("/regen", 7), ("More?", 7)):
        say(terminal, f"{keys}\r")
        assert reply(terminal).count("tokens of an image") == chunks
    say(terminal, "/clear\r")
    say(terminal, "Hi\r")
    assert "of an image" not in reply(terminal)
    say(terminal, "\x04")
    assert leave(terminal) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="no pseudo-terminals")
def test_the_progress_bar_is_gone_before_the_prompt_is_echoed(folder, model):
    terminal = start(*model, "-no-cnv", "--image", folder / "two.png", "-p", "Look here", "-n", "0")
    assert leave(terminal) == 0
    assert terminal.before.rindex("Encoding images") < terminal.before.index("Look here")
