"""The chat page in Chromium, before a real server whose words a grammar forces."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import FILL_STORAGE, Tab
from tests.support.relay import PAUSE, relaying
from tests.support.server import serving
from tests.support.tiny import TEMPLATE

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture(scope="module")
def server(browser, tiny_path):
    template = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
    with serving(
        "-m", tiny_path, "-a", "tiny", "-c", 1024, "-t", 1, "--temp", 0.35, "--chat-template", template
    ) as one:
        yield one


def said(relay):
    return [message["content"] for message in relay.requests[-1]["messages"]]


def test_a_reply_streams_with_its_speed_and_the_history_goes_with_the_next_message(tab, relay):
    expect(tab.model).to_have_text("tiny")
    tab.send("Hello", f"A **bold{PAUSE} é😀** end")
    expect(tab.reply.locator("strong")).to_have_text("bold")
    expect(tab.reply).to_have_attribute("aria-busy", "true")
    expect(tab.reply.locator(".summary")).to_have_text(re.compile(r"^\d+ tokens · \d+\.\d tokens/s$"))
    tab.input.fill("Too soon")
    tab.input.press("Enter")
    relay.resume()
    expect(tab.page.get_by_role("status")).to_have_text("A bold é😀 end")
    expect(tab.input).to_have_value("Too soon")
    tab.chat("Next")
    assert said(relay) == ["Hello", "A **bold é😀** end", "Next"]


def test_text_never_becomes_html(tab, relay):
    tab.chat(HOSTILE, f"{HOSTILE} ![a]({relay.url}image) [b](javascript:alert(3))")
    expect(tab.texts).to_have_text([HOSTILE, f"{HOSTILE} a [b](javascript:alert(3))"])
    expect(tab.titles).to_have_text([HOSTILE])
    expect(tab.reply.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    tab.send("More", f"Cut{PAUSE}")
    relay.cut(f"data: {json.dumps({'error': {'message': HOSTILE}})}\n\n".encode())
    expect(tab.notices).to_have_text([f"The server failed: {HOSTILE}"])
    expect(tab.page.locator("body script, img:not([src$='logo.svg'])")).to_have_count(0)


def test_reasoning_folds_and_everything_can_be_copied(tab, relay):
    answer = "Run:\n```sh\nif a; then\n\tb <c>\nfi\n```"
    tab.send("Why?", f"<think>Let me{PAUSE} see</think>{answer}")
    expect(tab.reply.locator("summary")).to_have_text("Thinking…")
    thought = tab.reply.locator("details p")
    expect(thought).to_be_hidden()
    tab.reply.locator("summary").click()
    relay.resume()
    tab.finish()
    expect(thought).to_have_text("Let me see")
    expect(thought).to_be_visible()
    for name, text in {"Copy code": "if a; then\n\tb <c>\nfi", "Copy reply": answer}.items():
        tab.button(name).click()
        expect(tab.button(name)).to_have_class(re.compile("done"))
        assert tab.clipboard() == text
    tab.page.evaluate("delete Clipboard.prototype.writeText")  # as over plain HTTP
    tab.button("Copy message").click()
    assert tab.clipboard() == "Why?"


def test_stopping_hangs_up_and_keeps_the_partial_reply(tab, relay):
    tab.send("Count", f"One two{PAUSE} three")
    expect(tab.texts).to_have_text(["Count", "One two"])
    tab.button("Stop").click()
    assert relay.client_left.wait(60)
    expect(tab.input).to_be_focused()
    expect(tab.notices).to_have_count(0)
    tab.page.reload()
    expect(tab.texts).to_have_text(["Count", "One two"])
    expect(tab.reply).to_contain_text("Stopped")


def test_a_broken_or_reloaded_stream_keeps_what_came(tab, relay):
    tab.send("First", f"Half{PAUSE} more")
    relay.cut()
    expect(tab.notices).to_have_text(["The connection ended before the reply did."])
    tab.send("Second", f"A longer part{PAUSE} more")
    expect(tab.texts.last).to_have_text("A longer part")
    tab.input.fill("Draft")
    tab.page.reload()
    expect(tab.texts).to_have_text(["First", "Half", "Second", "A longer part"])
    expect(tab.reply).to_contain_text("Unfinished")
    expect(tab.input).to_have_value("Draft")


def test_regenerating_and_editing_replace_what_follows(tab, relay):
    tab.chat("One", "A")
    tab.chat("Two", "B")
    tab.will_say("C")
    tab.button("Regenerate").click()
    expect(tab.texts).to_have_text(["One", "A", "Two", "C"])
    assert said(relay) == ["One", "A", "Two"]
    tab.button("Edit message").first.click()
    tab.page.keyboard.press("Escape")
    expect(tab.button("Edit message").first).to_be_focused()
    tab.page.keyboard.press("Enter")
    tab.page.keyboard.type(" more\n")
    expect(tab.texts).to_have_text(["One more", "C"])
    assert said(relay) == ["One more"]


def test_a_refusal_is_shown_and_loses_nothing(tab, relay):
    long = "z" * 1100
    tab.chat("One", "A")
    tab.chat(long)
    expect(tab.notices).to_contain_text(["The server answered 400: messages: the prompt is too long"])
    expect(tab.input).to_have_value(long)
    tab.button("Edit message").click()
    editor = tab.page.get_by_role("textbox", name="Edited message")
    editor.fill(long)
    editor.press("Enter")
    expect(editor).to_have_value(long)
    tab.button("Cancel").click()
    tab.page.route("**/completions", lambda route: route.abort())
    tab.button("Regenerate").click()
    expect(tab.notices).to_have_text(["The server cannot be reached."])
    expect(tab.texts).to_have_text(["One", "A"])


def test_settings_are_sent_and_kept_and_empty_ones_are_the_servers(tab, relay):
    numbers = {"Temperature": 0, "Top K": 7, "Top P": 0.5, "Min P": 0.25, "Repeat penalty": 1.5, "Max tokens": 3}
    tab.set(numbers | {"Seed": 42, "System prompt": "Be brief"})
    tab.page.reload()
    tab.chat("Hi", "abcdef")
    always = {"stream": True, "timings_per_token": True}
    assert relay.requests[-1] == always | {
        "messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}],
        **dict(zip(["temperature", "top_k", "top_p", "min_p", "repeat_penalty"], numbers.values(), strict=False)),
        "max_tokens": 3,
        "seed": 42,
    }
    expect(tab.texts.last).to_have_text("abc")
    expect(tab.reply).to_contain_text("Cut off")
    tab.set({"Top P": 2})
    expect(tab.page.get_by_label("Top P")).to_be_focused()
    for label, default in {"Temperature": "0.35", "Top K": "40", "Max tokens": "no limit", "Seed": "random"}.items():
        expect(tab.page.get_by_label(label)).to_have_attribute("placeholder", default)
    tab.button("Use defaults").click()
    tab.button("Save").click()
    tab.chat("Again")
    assert relay.requests[-1].keys() == {"messages", *always}


def test_it_asks_for_the_key(context, tiny_path):
    with serving("-m", tiny_path, "-a", "locked", "-t", 1, "--api-key", "clé€") as server, relaying(server) as relay:
        tab = Tab(context, relay)
        key, dialog = tab.page.get_by_label("API key"), tab.page.get_by_role("dialog")
        expect(dialog).to_contain_text("This server needs an API key.")
        tab.button("Cancel").click()
        tab.chat("Hello")
        expect(key).to_be_focused()
        tab.page.keyboard.type("wrong\n")
        expect(dialog).to_contain_text("The server refused this API key.")
        key.fill("clé€")
        key.press("Enter")
        expect(tab.model).to_have_text("locked")
        expect(tab.notices).to_have_count(0)
        tab.input.press("Enter")
        expect(tab.texts).to_have_text(["Hello", "Yes"])


def test_a_message_waits_for_the_model_to_load(context, relay):
    relay.is_loading = True
    tab = Tab(context, relay)
    expect(tab.model).to_have_text("Loading the model…")
    tab.send("Early")
    tab.input.press("Escape")
    expect(tab.input).to_have_value("Early")
    tab.input.press("Enter")
    assert not relay.requests
    relay.is_loading = False
    expect(tab.texts).to_have_text(["Early", "Yes"])
    expect(tab.model).to_have_text("tiny")


def test_enter_does_not_send_with_shift_or_in_an_input_method(tab):
    tab.will_say("Yes")
    tab.input.press("Enter")
    tab.input.fill("に")
    tab.input.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    tab.input.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    tab.input.press("Shift+Enter")
    expect(tab.input).to_have_value("に\n")
    expect(tab.texts).to_have_count(0)


def test_chats_are_switched_kept_and_deleted_even_while_one_replies(tab, relay):
    tab.send("Slow", f"Begun{PAUSE} and done")
    expect(tab.texts.last).to_have_text("Begun")
    tab.new_chat()
    tab.chat("Quick", "Done")
    relay.resume()
    tab.titles.last.click()
    expect(tab.texts).to_have_text(["Slow", "Begun and done"])
    tab.finish()
    tab.send("More", f"Held{PAUSE}")
    expect(tab.texts.last).to_have_text("Held")
    tab.delete("Slow")
    assert relay.client_left.wait(60)
    expect(tab.texts).to_have_count(0)
    tab.page.reload()
    expect(tab.titles).to_have_text(["Quick"])


def test_two_tabs_keep_each_others_work(tab, context, relay):
    other = Tab(context, relay)
    tab.chat("Mine")
    other.chat("Theirs")
    expect(tab.titles).to_have_text(["Theirs", "Mine"])
    other.titles.last.click()
    relay.is_loading = True
    tab.send("Left")
    other.send("Right")
    relay.is_loading = False
    for one, word in ((tab, "Left"), (other, "Right")):
        one.finish()
        expect(one.titles).to_have_text(["Mine", "Mine", "Theirs"])
        one.page.reload()
        expect(one.texts).to_have_text(["Mine", "Yes", word, "Yes"])


def test_a_turn_that_another_tab_wrote_over_is_saved_again(tab, context, relay):
    other = Tab(context, relay)
    tab.chat("One")
    expect(other.titles).to_have_count(1)
    before = other.page.evaluate("Object.entries(localStorage)[0]")
    tab.chat("Two")
    other.page.evaluate("([name, text]) => localStorage.setItem(name, text)", before)
    expect(tab.notices).to_contain_text(["Both versions are in the list"])
    expect(other.titles).to_have_count(2)
    tab.page.reload()
    expect(tab.texts).to_have_text(["One", "Yes", "Two", "Yes"])


def test_damaged_storage_is_reported_and_left_alone(tab):
    tab.chat("Sound")
    damaged = {
        "chat:a": '{"messages": [{"role": "us',
        "chat:b": '{"changes": [], "messages": [null]}',
        "settings": '{"top_k": []}',
    }
    store = (
        "all => Object.entries(all).forEach(([k, v]) => localStorage.setItem(`pyllama:${location.pathname}:${k}`, v))"
    )
    tab.page.evaluate(store, damaged)
    tab.page.reload()
    expect(tab.notices).to_contain_text(["settings are damaged", "2 chats in the browser's storage cannot be read"])
    tab.chat("Still works")
    expect(tab.texts).to_have_text(["Sound", "Yes", "Still works", "Yes"])
    assert sorted(tab.downloaded().split("\n")) == sorted([damaged["chat:a"], damaged["chat:b"]])


def test_full_storage_is_reported_until_there_is_room(tab):
    tab.chat("Old", "A reply that takes more room than the next")
    tab.new_chat()
    tab.page.evaluate(FILL_STORAGE)
    tab.chat("New")
    expect(tab.notices).to_contain_text(["1 chat could not be saved"])
    assert [message["content"] for message in json.loads(tab.downloaded())[0]["messages"]] == ["New", "Yes"]
    tab.delete("Old")
    expect(tab.notices).to_have_count(0)
    tab.page.reload()
    expect(tab.texts).to_have_text(["New", "Yes"])


def test_it_works_with_storage_switched_off(tab):
    block = "Object.defineProperty(window, name, { get() { throw new DOMException('', 'SecurityError'); } })"
    tab.page.add_init_script(f"for (const name of ['localStorage', 'sessionStorage']) {block}")
    tab.page.reload()
    tab.set({"Max tokens": 2})
    tab.chat("Hello", "abc")
    expect(tab.texts).to_have_text(["Hello", "ab"])
    expect(tab.notices).to_contain_text(["these settings last only", "1 chat could not be saved"])


def test_the_view_follows_a_reply_only_from_the_end(tab, relay):
    lines, scroller = "x\n\n" * 30, tab.page.get_by_role("region", name="Conversation")
    tab.send("Go", f"{lines}first{PAUSE}\n\n{lines}second{PAUSE}\n\n{lines}third")
    expect(tab.reply.get_by_text("first")).to_be_in_viewport()
    top = scroller.evaluate("view => view.scrollTop -= 10")
    relay.resume()
    expect(tab.reply).to_contain_text("second")
    assert scroller.evaluate("view => view.scrollTop") == top > 0
    tab.button("Go to the end").click()
    tab.input.fill("A draft\nof\nseveral\nlines")
    tab.input.press_sequentially(" that grows", delay=20)
    relay.resume()
    expect(tab.reply.get_by_text("third")).to_be_in_viewport()


def test_it_fits_a_phone_in_the_dark(browser, relay):
    size = {"width": 340, "height": 640}
    with browser.new_context(viewport=size, is_mobile=True, has_touch=True, color_scheme="dark") as context:
        tab, wide = Tab(context, relay), "w" * 80
        tab.send(wide, f"{wide}\n```\n{wide}\n```\n|{wide}|\n|-|")
        expect(tab.input).to_have_value(f"{wide}\n")
        tab.button("Send").tap()
        expect(tab.button("Regenerate")).to_be_visible()
        for part in ("html", "#scroller"):
            assert tab.page.locator(part).evaluate("part => part.scrollWidth") <= size["width"]
        shade = tab.page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", shade))) < 64
        expect(tab.titles).to_be_hidden()
        tab.button("Chats").tap()
        tab.titles.tap()
        expect(tab.titles).to_be_hidden()
