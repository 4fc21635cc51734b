"""The grammar of calls to a request's functions, in any of the syntaxes."""

import logging
from typing import Any

from pyllama.common.chat import schemas
from pyllama.common.chat import syntaxes as marks
from pyllama.common.chat.lark import ANYTHING, GAP, Lark, either, quoted, searched, without
from pyllama.common.chat.request import Demands, Json
from pyllama.common.chat.syntaxes import HARMONY, PYTHON_WORDS, Syntax, as_json
from pyllama.core.grammar import lark_json
from pyllama.errors import GrammarError

log = logging.getLogger(__name__)

_ID = "/[a-zA-Z0-9]{9}/"
_TAG_NAME = r'/[^<>"\n]+/'
_CONTENT_TYPES = ("", " json", f"{marks.CONSTRAIN}json", f" {marks.CONSTRAIN}json", f" {marks.CONSTRAIN} json")


class CallGrammar:
    def __init__(self, lark: Lark, syntax: Syntax, demands: Demands) -> None:
        self._lark, self._syntax, self._demands = lark, syntax, demands
        self._schemas: dict[str, Json] = {}
        bodies = []
        for name, schema in demands.functions.items():
            try:
                self._schemas[name] = schemas.closed(_enforceable(name, schema) if name in demands.lenient else schema)
                bodies.append(self._body(name, self._schemas[name]))
            except GrammarError as error:
                raise GrammarError(f"the parameters of the tool {name!r}: {error}") from None
        self.body = lark.rule(either(bodies))  # a call, without its start and end

    def after_marker(self) -> str:
        """All the calls, from the end of the syntax's marker."""
        syntax, markup = self._syntax, self._lark.markup
        call = f"{self.body} {markup(syntax.end)}"
        later = f"({GAP} {markup(syntax.separator.lstrip() + syntax.start)} {call})*"
        rest = (syntax.opening + syntax.start).removeprefix(syntax.marker)
        first = '" "? ' * rest.startswith("[") + markup(rest)  # older Mistral models put a space before their list
        closing = markup(syntax.closing.lstrip())
        return self._lark.rule(f'{first} {call} {later if self._demands.parallel else ""} "\\n"? {closing}')

    def as_json(self) -> str:
        """A bare call in JSON's own lexemes, so that an answer in JSON can begin as it does."""
        options = []
        for name, schema in self._schemas.items():
            fields = {"name": {"const": name}, self._syntax.key: {"$ref": "#"}}
            call = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
            options.append(self._json(call, schema))
        return either(options)

    def _json(self, schema: Any, root: Json) -> str:
        return self._lark.rule(lark_json(schemas.standing_alone(schema, root)))

    def _body(self, name: str, schema: Json) -> str:
        syntax, markup = self._syntax, self._lark.markup
        whole = lark_json(schema)  # which checks it
        if syntax.body == "tags":
            return f"{markup(name + syntax.middle)} {self._tags(schema)} {GAP}"
        arguments = self._lark.rule(whole)
        if syntax is HARMONY:
            recipient = syntax.start + name
            header = either([markup(f" {recipient}{syntax.middle}"), markup(f"{syntax.middle} {recipient}")])
            return f"{header} {self._lark.rule(either(markup(t + marks.BODY) for t in _CONTENT_TYPES))} {arguments}"
        if syntax.body == "json" and syntax.id_mark:
            return f"{markup(name + syntax.id_mark)} {_ID} {markup(syntax.middle)} {arguments}"
        if syntax.body == "json":
            return f"{markup(name + syntax.middle)} {arguments}"
        head = either(quoted(f'{head}, "{syntax.key}": ') for head in object_heads(syntax, name))
        call_id = f"""({quoted(f', "{syntax.id_mark}": "')} {_ID} {quoted('"')})?""" if syntax.id_mark else ""
        return f'{head} {arguments} {call_id} "}}"'

    def _tags(self, root: Json) -> str:
        schema, properties = schemas.resolved(root, root), schemas.properties_of(root)
        required = [str(key) for key in schema.get("required", ())]
        others = schema.get("additionalProperties", not properties)
        listed = properties | {key: others for key in required if key not in properties}
        terms = [self._tag(key, value, root) + "?" * (key not in required) for key, value in listed.items()]
        return " ".join([*terms, f"{self._tag(None, others, root)}*" if others is not False else ""])

    def _tag(self, key: str | None, schema: Any, root: Json) -> str:
        """One argument, by any name if there is no key."""
        lark, tags = self._lark, self._syntax.tags
        if key is not None and (not key or set(key) & set('<>"\n')):
            raise GrammarError(f"the name {key!r} cannot be written in a tag")
        options = schemas.alternatives(schema, root)
        texts = [_text(option) for option in options if option.get("type", "string") == "string"]
        others = [option for option in options if option.get("type") != "string"]
        values = [lark.until(without([tags.end.strip()], either(texts)), tags.end)] if texts else []
        name = lark.markup(tags.start) + (_TAG_NAME if key is None else "")

        def after(middle: str, value: str) -> str:
            return f"{quoted((key or '') + middle)} {value}"

        forms = [after(tags.before_text, value) for value in values]
        # Where nothing tells a string from JSON, any text may be JSON already.
        if others and not (ANYTHING in texts and tags.before_text == tags.before_json):
            types = schemas.types_of({"anyOf": others}, root)
            spelled = [word for word, value in PYTHON_WORDS.items() if _allows(others, types, value)]
            value = either([self._json({"anyOf": others}, root), *map(quoted, spelled)])
            forms.append(after(tags.before_json, f"{value} {lark.markup(tags.end)}"))
        return lark.rule(f'{name} {either(forms)} "\\n"')


def _enforceable(name: str, schema: Json) -> Json:
    try:
        lark_json(schemas.closed(schema))
    except GrammarError as error:
        log.warning("calls to %s are held to only part of its schema: %s", name, error)
        return schemas.loosened(schema)
    return schema


def object_heads(syntax: Syntax, name: str) -> list[str]:
    """How a call's object may begin."""
    head = f'"name": {as_json(name)}'
    return [f"{{{head}", f'{{"type": "function", {head}'][: 2 if syntax.is_bare else 1]


def _allows(options: list[Json], types: frozenset[str], word: str) -> bool:
    constants = [as_json(option["const"]) for option in options if "const" in option]
    kind = "null" if word == "null" else "boolean"
    return word in constants if len(constants) == len(options) else kind in types


def _text(schema: Json) -> str:
    """A terminal's expression for a string that is written without quotes."""
    if "const" in schema:
        return quoted(schema["const"])
    parts = []
    if schema.keys() & {"minLength", "maxLength"}:
        parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if pattern := schema.get("pattern"):
        parts.append(searched(pattern))
    return f"({' & '.join(parts)})" if parts else ANYTHING
