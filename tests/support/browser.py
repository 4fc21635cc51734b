"""Chromium, and the chat page as a user handles it."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import saying

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_PATIENCE = 120_000  # milliseconds; the first reply may compile kernels
FILL_STORAGE = """() => {
  for (let size = 1 << 22, n = 0; size; n++) {
    try { localStorage.setItem(`filler${n}`, "x".repeat(size)); } catch { size >>= 1; }
  }
}"""


@contextmanager
def chromium():
    """If PYLLAMA_TEST_CHROMIUM names one, it must be there."""
    if name := os.environ.get("PYLLAMA_TEST_CHROMIUM"):
        path = shutil.which(name) or pytest.fail(f"PYLLAMA_TEST_CHROMIUM: {name} was not found")
    else:
        path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
        if not path:
            pytest.skip("needs chromium on PATH, or its path in PYLLAMA_TEST_CHROMIUM")
    expect.set_options(timeout=_PATIENCE)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser


class Tab:
    def __init__(self, context, relay):
        self.page, self.relay = context.new_page(), relay
        self.page.set_default_timeout(_PATIENCE)
        self.page.goto(relay.url)
        self.input = self.page.get_by_role("textbox", name="Message", exact=True)
        self.texts = self.page.locator("article > .text")
        self.reply = self.page.get_by_role("article", name="Assistant").last
        self.titles = self.page.locator("#chats a")
        self.notices = self.page.locator("#notices").get_by_role("alert")
        self.model = self.page.locator("#model")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def will_say(self, reply):
        self.relay.added = {"grammar": saying(reply)}

    def send(self, message, reply="Yes"):
        self.will_say(reply)
        self.input.fill(message)
        self.input.press("Enter")

    def finish(self):
        expect(self.button("Stop")).to_be_hidden()

    def chat(self, message, reply="Yes"):
        self.send(message, reply)
        self.finish()

    def new_chat(self):
        self.page.get_by_role("link", name="New chat").click()

    def delete(self, title):
        self.button(f"Delete {title}").click()
        self.page.get_by_role("dialog").get_by_role("button", name="Delete").click()

    def set(self, settings):
        """By label."""
        self.button("Settings").click()
        for label, value in settings.items():
            self.page.get_by_label(label).fill(str(value))
        self.button("Save").click()

    def downloaded(self):
        with self.page.expect_download() as download:
            self.button("Download").click()
        return download.value.path().read_text(encoding="utf-8")

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")
