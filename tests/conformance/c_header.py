"""Reads the declarations of llama.h or of mtmd's headers, and the constants of the ggml headers beside them."""

import re
from typing import NamedTuple


class Variable(NamedTuple):
    type: str
    name: str


class Function(NamedTuple):
    result: str
    arguments: list[Variable]
    is_deprecated: bool


def _without_comments(path):
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)


def _type(text):
    return " ".join(re.sub(r"\b(const|struct)\b", "", text).replace("*", " * ").split())


def _variable(text):
    if callback := re.search(r"\(\s*\*(\w+)\)", text):
        return Variable("void *", callback[1])
    type, name = re.fullmatch(r"(.*?)(\w+)(?:\[\d+\])?", text.strip(), re.DOTALL).groups()
    return Variable(_type(type), name)


def _constants(text, known):
    """Of the #defines and enums. The values that these headers use read the same in Python."""

    def value(expression):
        return eval(re.sub(r"(?<=[0-9a-f])u\b", "", expression), {"__builtins__": {}}, known | found)

    found = {}
    for name, expression in re.findall(r"^[ \t]*#define[ \t]+(\w+)[ \t]+(-?\w+)[ \t]*$", text, re.MULTILINE):
        if expression in known | found or re.match(r"-?\d", expression):
            found[name] = value(expression)
    for body in re.findall(r"\benum\s+\w*\s*\{(.*?)\}", text, re.DOTALL):
        number = -1
        for name, expression in re.findall(r"(\w+)\s*(?:=([^,]+))?", body):
            found[name] = number = value(expression.strip()) if expression else number + 1
    return found


class Header:
    def __init__(self, path, *others):
        text = "".join(_without_comments(one).partition("\nnamespace ")[0] for one in (path, *others))  # no C++
        self.ggml_constants = _constants(
            "".join(_without_comments(path.with_name(name)) for name in ("ggml.h", "ggml-cpu.h")), {}
        )
        self.constants = _constants(text, self.ggml_constants)
        text = re.sub(r"^[ \t]*#.*", "", text, flags=re.MULTILINE)
        text = re.sub(r"union\s*\{(.*?)\};", r"\1", text, flags=re.DOTALL)
        self.structs = {
            name: [_variable(member) for member in body.split(";")[:-1]]
            for name, body in re.findall(r"\bstruct\s+(\w+)\s*\{(.*?)\}", text, re.DOTALL)
        }
        declarations = re.findall(r"(DEPRECATED\(\s*)?[A-Z]+_API\s+(DEPRECATED\()?([^(]*?)(\w+)\s*\(([^)]*)\)", text)
        assert len(declarations) == text.count("_API")
        self.functions = {
            name: Function(
                _type(result),
                [_variable(each) for each in arguments.split(",") if each.strip() not in ("void", "")],
                bool(outer or inner),
            )
            for outer, inner, result, name, arguments in declarations
        }
