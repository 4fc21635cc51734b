"""Renders a Jinja chat template in a sandbox, in the dialect of transformers."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from pyllama.core.chat import memo
from pyllama.core.chat.budget import TemplateBudget, TemplateLimitError
from pyllama.core.chat.sandbox import BUDGET, Sandbox
from pyllama.errors import TemplateError

Message = Mapping[str, Any]

MAX_SOURCE = 1 << 20  # characters
_ESCAPING = ("e", "escape", "forceescape", "striptags", "urlencode", "urlize", "xmlattr")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only passes them on."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_pass_on"), [], [], body).set_lineno(line)

    def _pass_on(self, caller: Callable[[], str]) -> str:
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    value = list(value) if isinstance(value, Iterator) else value  # as from `map`, which llama.cpp takes
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _patterns(node: nodes.Node, is_written: bool = False) -> Iterator[str]:
    """The strings that a template may look for in its input: all but those that it only writes."""
    if isinstance(node, nodes.Const) and isinstance(node.value, str) and not is_written:
        yield node.value
    is_written = isinstance(node, nodes.Output) or (
        is_written and isinstance(node, nodes.Add | nodes.Concat | nodes.CondExpr)
    )
    for child in node.iter_child_nodes():
        yield from _patterns(child, is_written)


def _escapes(tree: nodes.Template) -> bool:
    """Whether a template may escape HTML, as Jinja does with a text that is added to one marked `safe`."""

    def is_safe(node: nodes.Node) -> bool:
        return any(one.name == "safe" for one in node.find_all(nodes.Filter))

    safe = {
        one.target.name for one in tree.find_all(nodes.Assign) if isinstance(one.target, nodes.Name) and is_safe(one)
    }
    safe.add("safe")
    sides = [side for one in tree.find_all(nodes.Add) for side in (one.left, one.right)]
    is_added = any(getattr(one, "name", "") in safe for one in sides)
    return is_added or any(one.name in _ESCAPING for one in tree.find_all(nodes.Filter))


class ChatTemplate:
    """A Jinja chat template, which is rendered in a sandbox."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise TemplateError(f"the chat template has {len(source)} characters, and at most {MAX_SOURCE} are taken")
        extensions = [loopcontrols, _Generation]
        sandbox = Sandbox({"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            tree = sandbox.parse(source)
            names = list(tree.find_all(nodes.Name))
            self.patterns, self.escapes = frozenset(_patterns(tree)), _escapes(tree)
            sandbox.extend(**{memo.NAME: memo.StatementMemo(tree, sandbox.globals)})
            self._template = sandbox.from_string(sandbox.metered(tree))
        except TemplateSyntaxError as error:
            raise TemplateError(f"the chat template has an error in line {error.lineno}: {error.message}") from None
        except Exception as error:
            raise TemplateError(f"the chat template cannot be compiled: {error}") from error
        parameters = {name.name for name in names if name.ctx == "param"}
        self.variables = frozenset(name.name for name in names if name.ctx == "load") - parameters  # that it may read

    def render(self, messages: Sequence[Message], add_generation_prompt: bool, /, **variables: Any) -> str:
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            outer = BUDGET.set(TemplateBudget(variables))
        except RecursionError:
            raise TemplateError("the messages or variables are nested too deeply") from None
        try:
            return self._template.render(variables)
        except TemplateLimitError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template failed: {error}") from error
        finally:
            BUDGET.reset(outer)
