import json
import tracemalloc

import jinja2
import pytest

from pyllama.core.chat import budget
from pyllama.core.chat.template import ChatTemplate
from pyllama.errors import TemplateError

HELLO = [{"role": "user", "content": "hello"}]
HUGE = 10**9


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("a\n{% for m in %}", "line 2"),
        ("{{ messages.__class__ }}", "Python attribute '__class__'"),
        ("{{ cycler.__init__.__globals__ }}", "Python attribute"),
        ("{{ messages.append(1) }}", "'append'"),
        ("{{ messages[0].content.pop() }}", "'pop'"),
        ("{{ dict.update(messages[0], a=1) }}", "update"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% include 'secrets' %}", "failed"),
    ],
)
def test_a_bad_template_is_refused(source, words):
    with pytest.raises(TemplateError, match=words):
        ChatTemplate(source).render(HELLO, True)


def repeated(start, step):
    return f"{{% set n = namespace(x={start}) %}}{{% for i in range(99) %}}{step}{{% endfor %}}{{{{ n.x }}}}"


_STEPS = [
    "n.x ~ n.x",
    "n.x + n.x",
    "[n.x, n.x]",
    "(n.x, n.x)",
    "{1: n.x, 2: n.x}",
    "dict(a=n.x, b=n.x)",
    "n.x | tojson",
]
_EXPRESSIONS = [
    *(f"'a'.{method}({HUGE})" for method in ("center", "ljust", "rjust", "zfill")),
    *(f"[1] | {name} | list" for name in (f"batch({HUGE}, 0)", f"slice({HUGE})", f"tojson(indent={HUGE})")),
    *(f"'a' * {HUGE}", f"{HUGE} * [1]", f"9 ** {HUGE}", f"'\\t'.expandtabs({HUGE})", f"(1).to_bytes({HUGE}, 'big')"),
    *(f"'a' | center(width={HUGE})", f"'a\\nb' | indent({HUGE})", f"['a'] | map('center', {HUGE}) | list"),
    *(f"'%{HUGE}d' % 1", f"'%*d' % ({HUGE}, 1)", f"'%.{HUGE}f' | format(1)", f"'%(a){HUGE}d' % dict(a=1)"),
    *(f"'{{:{HUGE}}}'.format(1)", f"'{{:{{}}}}'.format(1, {HUGE})", f"'{{a:{{b}}}}'.format_map(dict(a=1, b='{HUGE}'))"),
    *("s.replace('a', s)", "s | replace('', s)", "s.join(s)", "s | join(s)", "s.translate({97: s})"),
    *("('{0}' * 9999).format(s)", "s | wordwrap(1, wrapstring=s)", "s.encode().replace('a'.encode(), s.encode())"),
    f"1 | round(-{HUGE})",
]


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in s %}{% for b in s if false %}{% endfor %}{% endfor %}",
        "{% for a in s recursive %}{% if loop.depth < 9 %}{{ loop(s) }}{% endif %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in s %}{{ s }}{% endfor %}",
        "{% for a in s %}" + "text" * 9999 + "{% endfor %}",
        repeated("'ab'", "{% set y %}{{ n.x }}{{ n.x }}{% endset %}{% set n.x = y %}"),
        repeated("9", "{% set n.x = n.x * n.x %}"),
        repeated("[s]", "{% set _ = n.x.append(n.x) %}"),
        *(repeated("'ab'", f"{{% set n.x = {step} %}}") for step in _STEPS),
        *(f"{{{{ {expression} }}}}" for expression in _EXPRESSIONS),
    ],
    ids=lambda source: source[:90],
)
def test_a_template_that_would_never_end_is_refused_in_little_memory(monkeypatch, source):
    monkeypatch.setattr(budget, "BASE_ALLOWANCE", 1 << 17)
    tracemalloc.start()
    try:
        with pytest.raises(budget.TemplateLimitError):
            ChatTemplate("{% set s = 'a' * 9999 %}" + source).render(HELLO, True)
        assert tracemalloc.get_traced_memory()[1] < 1 << 23
    finally:
        tracemalloc.stop()


def test_a_namespace_offers_no_hooks():
    assert ChatTemplate("{{ namespace(__html__='a'.upper) | e }}").render(HELLO, True) == "&lt;Namespace&gt;"


def test_a_namespaces_list_can_grow_and_shrink_but_not_the_callers():
    source = "{% set n = namespace(x=messages) %}{% set _ = n.x.append(1) %}"
    source += "{{ n.x.pop(0).role }}{{ n.x }}{{ messages | length }}"
    assert ChatTemplate(source).render(HELLO, True) == "user[1]1"


def test_a_recursive_loop_still_renders():
    source = "{% for a in [1, [2, [3]]] recursive %}{{ loop(a) if a is iterable else a ~ loop.length }}{% endfor %}"
    assert ChatTemplate(source).render(HELLO, True) == "122231"


def test_a_template_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", -1)
    with pytest.raises(TemplateError, match="seconds"):
        ChatTemplate("{% for a in range(9999) %}{% endfor %}").render(HELLO, True)


def test_a_long_chat_may_be_gathered_in_a_loop(monkeypatch):
    monkeypatch.setattr(budget, "BASE_ALLOWANCE", 0)
    source = "{% set n = namespace(x='') %}{% for m in messages %}{% set n.x = n.x ~ m.content ~ '.' %}{% endfor %}"
    messages = [{"role": "user", "content": "a" * 999}] * 300
    assert len(ChatTemplate(source + "{{ n.x }}").render(messages, True)) == 300_000


def test_the_states_of_a_growing_text_are_not_kept():
    template = ChatTemplate("{% set n = namespace(x='') %}{% for m in messages %}{% set n.x = n.x ~ m %}{% endfor %}")
    tracemalloc.start()
    try:
        template.render(["a" * 999] * 600, True)  # 180 MB in all
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


def test_the_time_allowed_grows_as_a_search_for_each_message_does(monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", -1)
    with pytest.raises(TemplateError, match="-151 seconds"):
        ChatTemplate("{% for m in messages %}{% endfor %}").render(HELLO * 10_000, True)


def test_variables_that_hold_themselves_are_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(TemplateError, match="nested too deeply"):
        ChatTemplate("").render([], False, tools=endless)


def test_the_text_for_the_same_tools_is_made_once(monkeypatch):
    source = "{% macro f(t) %}{% set n = namespace(x=t | tojson) %}{{ n.x }}{% endmacro %}{% set n = namespace() %}"
    source += "{% if tools %}{% for t in tools %}{{ f(t) }}{% endfor %}{% endif %}{{ messages[0].content }}"
    template = ChatTemplate(source)
    assert template.render(HELLO, True, tools=[{"a": 1}]) == '{"a": 1}hello'
    monkeypatch.setattr(json, "dumps", None)
    assert template.render([{"content": "!"}], True, tools=[{"a": 1}]) == '{"a": 1}!'


@pytest.mark.parametrize(
    "source",
    [
        "{% for t in tools %}{{ t }}{{ x }}{% endfor %}",
        "{% for t in tools if x %}{{ t }}{% else %}{{ x is defined }}{% endfor %}",
        "{% macro g() %}{{ x }}{% endmacro %}{% macro f(t) %}{{ t }}{{ g() }}{% endmacro %}{{ f(tools) }}",
        "{% macro f(t, y=x) %}{{ y }}{% endmacro %}{{ f(tools) }}",
        "{% set y = messages[0].content %}{% for t in tools %}{{ y }}{% set y = 1 %}{% endfor %}",
        "{% for t in tools %}{% if not t %}{% set x = 0 %}{% endif %}{{ x }}{% endfor %}",
        "{% for t in tools %}{% for x in [x] %}{{ x }}{% endfor %}{% endfor %}",
        "{% set n = namespace(a=0) %}{% for t in tools %}{% set n.a = n.a + 1 %}{% endfor %}{{ n.a }}",
        "{% set n = namespace(a=0) %}{% macro f() %}{% set n.a = 1 %}{% endmacro %}{{ tools and f() }}{{ n.a }}",
        "{% if x %}{% macro f(t) %}a{% endmacro %}{% else %}{% macro f(t) %}b{% endmacro %}{% endif %}{{ f(tools) }}",
        "{% set c = cycler(1, 2, 3) %}{% for t in tools %}{{ c.next() }}{% endfor %}{{ c.next() }}",
    ],
)
def test_text_that_is_kept_is_what_jinja_would_write(source):
    template, theirs = ChatTemplate(source), jinja2.Environment().from_string(source)
    for more in [{}, {"x": None}, {"x": 1}, {"x": True}, {"x": 1.0}, {"x": "1"}, {"x": 0}] * 2:
        for tools in ([{"a": 1, "b": 2}], [{"b": 2, "a": 1}], [1, 0]):
            messages = [{"content": repr(more)}]
            assert template.render(messages, True, tools=tools, **more) == theirs.render(
                more, messages=messages, tools=tools
            )
