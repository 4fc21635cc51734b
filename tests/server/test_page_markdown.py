"""The chat page's Markdown, in Chromium. Whole texts are laid out as CommonMark and GitHub's extensions say."""

import random
import re

import pytest

from tests.support.browser import chromium

LOAD = """async () => {
  const modules = await Promise.all([import("./page/markdown.js"), import("./page/tree.js")]);
  const { markdown, build, node, patch } = Object.assign({}, ...modules);
  const whole = (text, isGrowing) => build(node("div", markdown(text, isGrowing)));
  const depth = (tree) => tree.tag ? 1 + tree.children.reduce((most, one) => Math.max(most, depth(one)), 0) : 0;
  window.html = (text, isGrowing) => whole(text, isGrowing).innerHTML;
  window.depthOf = (text, isGrowing) => depth(node("div", markdown(text, isGrowing)));
  window.streamed = (text) => {
    const element = document.createElement("div");
    for (let end = 0, before = []; end <= text.length; end++) {
      const [part, isGrowing] = [text.slice(0, end), end < text.length];
      patch(element, before, (before = markdown(part, isGrowing)));
      if (!element.isEqualNode(whole(part, isGrowing))) throw new Error(`patching differs at ${JSON.stringify(part)}`);
    }
    return element.textContent;
  };
}"""

WHOLE = {
    "# A\n### B *c* ##\n#no": "<h1>A</h1><h3>B <em>c</em></h3><p>#no</p>",
    "A\n===\nb\r\nc\n\n* * *": "<h1>A</h1><p>b\nc</p><hr>",
    "***a*** __b__ ~~c~~": "<p><em><strong>a</strong></em> <strong>b</strong> <del>c</del></p>",
    "*a**b**c* **d *e***": "<p><em>a<strong>b</strong>c</em> <strong>d <em>e</em></strong></p>",
    r"snake_case_name 2 * 3 * 4 \*a\* **b": "<p>snake_case_name 2 * 3 * 4 *a* **b</p>",
    "`*a*` `` b`c `` `d": "<p><code>*a*</code> <code>b`c</code> `d</p>",
    "````py x\n```\n# <a>\n````\nb": "[py]<pre><code>```\n# &lt;a&gt;</code></pre><p>b</p>",
    "a\n\n    b\n      c\n": "<p>a</p>[]<pre><code>b\n  c</code></pre>",
    "- a\n  - b\n\t- c\n- d\ne": "<ul><li>a<ul><li>b<ul><li>c</li></ul></li></ul></li><li>d\ne</li></ul>",
    "3. a\n\n   ```\n    b\n   ```\n4. c": '<ol start="3"><li>a[]<pre><code> b</code></pre></li><li>c</li></ol>',
    "In\n1984. A\n1. b": "<p>In\n1984. A</p><ol><li>b</li></ol>",
    "> a\nb\n> > c\n\nd": "<blockquote><p>a\nb</p><blockquote><p>c</p></blockquote></blockquote><p>d</p>",
    "x\na | b\n-|-:\n`c\\|d` | *e*": '<p>x</p><table><tr><th>a</th><th class="right">b</th></tr>'
    '<tr><td><code>c|d</code></td><td class="right"><em>e</em></td></tr></table>',
    "| a | b |\n| - |": "<p>| a | b |\n| - |</p>",
    '[*a*](http://x.test/(b) "c")': '<p><a href="http://x.test/(b)"><em>a</em></a></p>',
    "(https://x.test/a_b_).": '<p>(<a href="https://x.test/a_b">https://x.test/a_b</a>_).</p>',
    "<mailto:a@x.test>": '<p><a href="mailto:a@x.test">mailto:a@x.test</a></p>',
    "[http://x.test](http://y.test)": '<p><a href="http://y.test/">http://x.test</a></p>',
}
GROWING = {
    "a **b": "<p>a <strong>b</strong></p>",
    "a **b*": "<p>a <strong>b</strong></p>",
    "a **": "<p>a </p>",
    "2*3 and `co": "<p>2*3 and <code>co</code></p>",
    "*a\n\nb": "<p>*a</p><p>b</p>",
    "see [a](http://x.te": "<p>see <span>a</span></p>",
    "a\n--": "<p>a</p>",
    "- a\n  - *b": "<ul><li>a<ul><li><em>b</em></li></ul></li></ul>",
    "```c\nint\n``": "[c]<pre><code>int</code></pre>",
    "| a | b |\n|--": "<table><tr><th>a</th><th>b</th></tr></table>",
}
REFUSED = ["javascript:alert(1)", "JaVaScRiPt:a", "<java\tscript:a>", "data:text/html,a", "file:///a", "//x.test", "/a"]
REPEATED = ["> ", "- ", "1. > ", "*a ", "**a _b ", "[", "![a](", "[a](b ", '[a](b "', "a`` ", "<http:", "http://(", "|"]
REPEATED += ["a|\n", "-|", " ", "#", " #", "~", "\n", "\\", "- a\n", "*a* "]


@pytest.fixture(scope="module")
def page(tiny_server):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(tiny_server.url)
        page.evaluate(LOAD)
        yield page


def html(page, text, is_growing=False):
    """Without the page's own trimmings. A code block's language is in brackets."""
    found = page.evaluate("given => html(...given)", [text, is_growing])
    found = re.sub(r'<div class="code-head"><span>(.*?)</span>.*?</div>', r"[\1]", found)
    found = re.sub(r"<li><p>(.*?)</p>", r"<li>\1", found, flags=re.S)
    return re.sub(r'</?(div|thead|tbody)[^>]*>| (target|rel|tabindex)="[^"]*"', "", found)


def test_whole_texts(page):
    assert {text: html(page, text) for text in WHOLE} == WHOLE


def test_an_unfinished_end_looks_like_what_it_will_be(page):
    assert {text: html(page, text, is_growing=True) for text in GROWING} == GROWING


def test_other_kinds_of_link_stay_text(page):
    for address in REFUSED:
        assert "<a" not in html(page, f"[a]({address}) ![a]({address}) <{address}>")


def test_streaming_any_text_ends_as_the_whole_does_and_drops_no_word(page):
    marks = ["*", "**", "_", "~~", "`", "[", "]", "(", ")", "\n", "\n\n", " ", "  ", "- ", "> ", "# ", "|", "|-|", "\\"]
    rng = random.Random(0)
    for _ in range(150):
        text = "".join(rng.choices([*marks, "\n```\n", *"xxxxxx"], k=30))
        assert page.evaluate("text => streamed(text)", text).count("x") == text.count("x"), text


def test_long_hostile_texts_finish_with_bounded_nesting(page):
    for unit in REPEATED:
        text = unit * (40_000 // len(unit)) + "a" + "b* c_ d** " * 100
        assert page.evaluate("text => Math.max(depthOf(text, true), depthOf(text, false))", text) < 80, unit
