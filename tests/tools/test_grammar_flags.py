import pytest

from pyllama.core.grammar import Constraint
from pyllama.errors import ArgumentError, GrammarError
from tools.flags.grammar import add_grammar_flags, given_constraint
from tools.flags.parser import Parser


def given(*words):
    parser = Parser("tool", "")
    add_grammar_flags(parser.add_argument_group("grammar"))
    return given_constraint(parser.parse(list(map(str, words))))


def test_each_flag_keeps_its_backslashes():
    assert given() is None
    assert given("--grammar", r'root ::= "\\n"') == Constraint.gbnf(r'root ::= "\\n"')
    assert given("-j", r'{"const": "\n"}') == Constraint.json_schema({"const": "\n"})
    assert given("--regex", r"-\\t") == Constraint.regex(r"-\\t")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "g").write_bytes('root ::= "é"\r\n'.encode(encoding))
    (tmp_path / "s").write_bytes('{\r\n"const": "é"}\r\n'.encode(encoding))
    assert given("--grammar-file", tmp_path / "g") == Constraint.gbnf('root ::= "é"\r\n')
    assert given("-jf", tmp_path / "s") == Constraint.json_schema({"const": "é"})


def test_refusals_name_the_flag_or_the_file(tmp_path):
    (tmp_path / "empty.gbnf").touch()
    with pytest.raises(GrammarError, match=r"empty\.gbnf: the grammar has no rule named 'root'"):
        given("--grammar-file", tmp_path / "empty.gbnf")
    with pytest.raises(GrammarError, match=r"--json-schema: .* line 1 column 2"):
        given("-j", "{type: 1}")
    with pytest.raises(ArgumentError, match="only one of --json-schema and --regex"):
        given("--regex", "a", "-j", "{}")
    with pytest.raises(ArgumentError, match="cannot read"):
        given("-jf", tmp_path / "missing.json")
