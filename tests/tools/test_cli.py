import json
import os
import subprocess

import pytest

from pyllama.errors import ArgumentError
from tests.support import commands, engine, probes, tiny
from tools.flags.text import argument_text

RAW = ("-no-cnv", "-n", "12", "-s", "1", "--ignore-eos")


def cli(*arguments, **options):
    return commands.output_here("llama-cli", *arguments, **options)


def test_the_readme_command_answers(smol_path):
    reply = commands.output("llama-cli", "-hf", probes.SMOL, "-p", "Why is the sky blue?", "--temp", "0", "-n", "80")
    assert "scatter" in reply
    assert "<|" not in reply


def test_raw_completion_prints_the_prompt_unless_asked_not_to(smol_path):
    arguments = ("--model", smol_path, "--prompt", "The capital of France is", "-no-cnv", "--temp=0", "--predict", "1")
    assert cli(*arguments) == "The capital of France is Paris\n"
    assert cli(*arguments, "--no-display-prompt", "--no-mmap", "-v", "-ngl", "99", "-fa", "on") == " Paris\n"


def test_a_reverse_prompt_ends_the_reply(smol_path):
    assert (
        cli("-m", smol_path, "-p", "1, 2, 3,", "-no-cnv", "--temp", "0", "-r", "never", "-r", ", 6")
        == "1, 2, 3, 4, 5\n"
    )


def test_the_system_prompt_reaches_the_template(tiny_path):
    text = "<|im_start|>system\\nS<|im_end|>\\n<|im_start|>user\\nU<|im_end|>\\n<|im_start|>assistant\\n"
    expected = cli("-m", tiny_path, "-p", text, "--no-display-prompt", *RAW)
    assert cli("-m", tiny_path, "-sys", "S", "-p", "U", *RAW[1:]) == expected
    assert cli("-m", tiny_path, "-sys", "S", *RAW[1:], stdin=b"U\n") == expected
    assert cli("-m", tiny_path, "-sys", "S", "-p", "U", "-i", *RAW[1:], stdin=b"never read\n") == expected


def test_batch_sizes_and_threads_do_not_change_a_seeded_reply(tiny_path):
    arguments = ("-m", tiny_path, "-p", probes.PROSE, *RAW)
    assert cli(*arguments) == cli(*arguments, "-b", "16", "-ub", "5", "-t", "1", "--no-repack")


@pytest.mark.parametrize(
    "flag", ["-s 2", "--temp 3", "--top-k 2", "--top-p 0.3", "--min-p 0.7", "--repeat-penalty 9", "--rope-scale 8"]
)
def test_each_option_changes_the_reply(tiny_path, flag):
    arguments = ("-m", tiny_path, "-p", "hello there", *RAW, "-n", "40")
    assert cli(*arguments, *flag.split()) != cli(*arguments)


def test_a_models_own_sampling_defaults_yield_to_flags(tiny_path, tmp_path):
    path = engine.rewrite(tiny_path, tmp_path / "advised.gguf", {"general.sampling.top_k": 1})
    assert cli("-m", path, "-p", "a", *RAW) == cli("-m", tiny_path, "-p", "a", "--top-k", "1", *RAW)
    assert cli("-m", path, "-p", "a", "--top-k", "40", *RAW) == cli("-m", tiny_path, "-p", "a", *RAW)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: f"{text}\r\n".encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\ufeff{text}\n".encode("utf-16-be"),
    ],
)
def test_a_prompt_file_as_people_save_it(tiny_path, tmp_path, saved):
    text = "-first é\r\nsecond \\n line"
    (tmp_path / "prompt.txt").write_bytes(saved(text))
    output = cli("-m", tiny_path, "-f", tmp_path / "prompt.txt", *RAW)
    assert output.startswith(text)
    assert output == commands.output("llama-cli", "-m", tiny_path, "-p", text, "--no-escape", *RAW, LC_ALL="C")


@pytest.mark.parametrize("template", ["{% for %}", "{{ messages.__class__.__mro__ }}"])
def test_with_a_bad_template_chat_is_refused_and_completion_works(tiny_path, tmp_path, template):
    path = engine.rewrite(tiny_path, tmp_path / "bad.gguf", {"tokenizer.chat_template": template})
    assert "-no-cnv" in commands.refusal_here("llama-cli", "-m", path, "-p", "a")
    assert cli("-m", path, "-p", "a", *RAW) == cli("-m", tiny_path, "-p", "a", *RAW)


def test_a_folder_without_a_template_completes_text_until_its_positions_end(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "gpt2", "gpt2", settings={"chat_template": None})
    done = commands.run("llama-cli", "-m", folder, "-p", "hello", "--ignore-eos", "-c", "999")
    assert (done.returncode, done.stdout[:5]) == (0, b"hello")
    assert b"context is full" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-c", "128", "-no-cnv", "-p", "x" * 129], "129 tokens, but the context holds 128"),
        (["-p", "a", "--grammar", "root ::= missing"], "missing"),
        (["-p", "a", "--chat-template", "chatlm"], "chatml"),
        (["-p", "a", "--chat-template-kwargs", "[1]"], "JSON object"),
        (["-p", "a", "--prompt-cache-all"], "need --prompt-cache"),
        (["-p", "a", "-ptc", "5"], "-ptc"),
        (["-p", "a", "-c", "-5"], "--ctx-size"),
        (["-p", "a", "--temp", "nan"], "temperature"),
        (["-p", "a", "-f", "b"], "not both"),
        (["-p", "a", "-sys", "b", "-no-cnv"], "system prompt"),
        (["-p", "\\xff"], "UTF-8"),
        (["-f", "missing.txt"], "missing.txt"),
        (["-p"], "needs a value"),
        ([], "nothing to answer"),
        (["-p", "a", "-m", "README.md"], "not a GGUF file"),
    ],
)
def test_a_refusal_is_one_line(tiny_path, arguments, words):
    model = [] if "-m" in arguments else ["-m", tiny_path]
    assert words in commands.refusal_here("llama-cli", *model, *arguments)


def test_a_closed_pipe_ends_it_quietly(smol_path):
    command = commands.command("llama-cli", "-m", smol_path, "-p", "a", "--ignore-eos")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(3)
        process.stdout.close()
        assert process.wait(120) == 141
        assert b"Error" not in process.stderr.read()


def test_two_dashes_can_be_a_value_and_unread_input_is_mentioned(tiny_path):
    done = commands.run("llama-cli", "-m", tiny_path, "-p", "--", "-r", "--", *RAW, stdin=b"unread")
    assert done.stdout.startswith(b"--")
    assert b"standard input is not read" in done.stderr


def test_templates_by_name_from_a_file_and_with_arguments(tiny_path, tmp_path):
    def completing(text):
        return cli("-m", tiny_path, "-p", text, "--no-display-prompt", *RAW)

    chat = ("-m", tiny_path, "-p", "U", *RAW[1:])
    assert cli(*chat, "--chat-template", "vicuna") == completing("USER: U\\nASSISTANT:")
    (tmp_path / "t.jinja").write_text("{{ lead }}{{ enable_thinking }}\r\n{{ messages[0].content }}\r\n", "utf-16")
    flags = ("--chat-template-file", tmp_path / "t.jinja", "--chat-template-kwargs", '{"lead": "Q"}', "-rea", "off")
    assert cli(*chat, *flags) == completing("QFalse\\nU")


def test_a_checkpoints_json_file_gives_its_template(tiny_path, tmp_path):
    chat, path = ("-m", tiny_path, "-p", "U", *RAW[1:]), tmp_path / "tokenizer_config.json"
    template = '{{ "Q" }}\n{{ messages[0].content }}'
    path.write_text(json.dumps({"chat_template": template, "eos_token": "x"}), "utf-8-sig")
    assert cli(*chat, "--chat-template-file", path) == cli(*chat, "--chat-template", template)
    path.write_text(json.dumps({"chat_template": [{"name": "default", "template": template}]}))
    assert "is JSON, but" in commands.refusal_here("llama-cli", *chat, "--chat-template-file", path)


def test_an_argument_is_the_text_that_the_locale_made_of_it(monkeypatch):
    monkeypatch.setattr(os, "fsencode", lambda text: text.encode("latin-1"))
    assert argument_text("é\udcc3\udca9", "-p", escape=False) == "éé"
    with pytest.raises(ArgumentError, match="-p has half a character"):
        argument_text("\ud83e", "-p", escape=False)


def test_a_grammar_or_a_schema_shapes_the_reply(tiny_path):
    assert cli("-m", tiny_path, "-p", "a", "--grammar", 'root ::= "yes"') == "yes\n"
    assert cli("-m", tiny_path, "-p", "a", "-no-cnv", "-j", '{"const": 12}') == "a12\n"


def test_a_key_can_be_overridden(tiny_path):
    arguments = ("-m", tiny_path, "-p", "a", *RAW)
    assert cli(*arguments, "--override-kv", "general.sampling.top_k=int:1") == cli(*arguments, "--top-k", "1")


def test_each_tool_has_two_names(tiny_path):
    expected = cli("-m", tiny_path, "-p", "a", *RAW)
    assert commands.output("llama-completion", "-m", tiny_path, "-p", "a", *RAW[1:]) == expected
    assert commands.output("pyllama", "cli", "-m", tiny_path, "-p", "a", *RAW) == expected
    assert "llama-gguf-split" in commands.output("pyllama", "gguf-split", "--help")
    assert "no command 'nothing'" in commands.refusal("pyllama", "nothing")
