"""Images on the chat page, in Chromium, before a real server that sees."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.support import projectors
from tests.support.browser import FILL_STORAGE, Tab
from tests.support.relay import relaying

ONE, TWO = projectors.image(131, 60), projectors.image(40, 40)
HOSTILE = "<img src=x onerror=alert(1)>.png"
TRANSFER = """([kind, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  return !document.activeElement.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""
PUT_ON_CLIPBOARD = """bytes => navigator.clipboard.write(
  [new ClipboardItem({ "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }) })]
)"""
COUNT_STORED = """() => new Promise((resolve) => {
  indexedDB.open(`pyllama:${location.pathname}:pictures`).onsuccess = ({ target: { result } }) => {
    const request = result.transaction("pictures").objectStore("pictures").count();
    request.transaction.oncomplete = () => resolve(request.result);
  };
})"""


@pytest.fixture
def server(vision_server):
    return vision_server


@pytest.fixture
def tab(tab):
    expect(tab.model).to_have_text("vision")
    return tab


def as_file(image, name="a.png", **options):
    kind = "jpeg" if name.endswith(".jpg") else "png"
    image.save(file := io.BytesIO(), kind, **options)
    return {"name": name, "mimeType": f"image/{kind}", "buffer": file.getvalue()}


def attached(tab):
    return tab.page.get_by_role("list", name="Attached images").get_by_role("img")


def shown(tab):
    return tab.page.locator("article > .images").get_by_role("img")


def attach(tab, *files):
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach images").click()
    chooser.value.set_files(files)
    expect(attached(tab).last).to_have_attribute("alt", files[-1]["name"])
    expect(tab.button("Send")).to_be_enabled()


def transfer(tab, kind, image):
    """Whether the page took the event from the browser."""
    return tab.page.evaluate(TRANSFER, [kind, f"{kind}.png", list(as_file(image)["buffer"])])


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def plain(image):
    return image.size, image.convert("RGB").tobytes()


def sent(relay, at=0):
    """The parts of a message in the last request."""
    parts = relay.requests[-1]["messages"][at]["content"]
    return [part["text"] if part["type"] == "text" else plain(opened(part["image_url"]["url"])) for part in parts]


def expect_stored(tab, count):
    for _ in range(3000):
        if (found := tab.page.evaluate(COUNT_STORED)) == count:
            break
        tab.page.wait_for_timeout(10)
    assert found == count


def test_images_come_by_button_paste_and_drop_and_can_be_removed(tab, relay):
    attach(tab, as_file(ONE, HOSTILE), as_file(ONE, "b.png"))
    tab.page.evaluate(PUT_ON_CLIPBOARD, list(as_file(TWO)["buffer"]))
    tab.input.press("ControlOrMeta+v")
    expect(attached(tab)).to_have_count(3)
    transfer(tab, "dragenter", ONE)
    expect(tab.page.get_by_text("Drop images")).to_be_visible()
    assert transfer(tab, "dragover", ONE)
    assert transfer(tab, "drop", ONE)
    expect(tab.page.get_by_text("Drop images")).to_be_hidden()
    expect(attached(tab)).to_have_count(4)
    tab.button("Remove b.png").click()
    tab.chat("What?")
    assert sent(relay) == [plain(ONE), plain(TWO), plain(ONE), "What?"]
    expect(tab.texts).to_have_text(["What?", "Yes"])
    expect(attached(tab)).to_have_count(0)
    expect(shown(tab)).to_have_count(3)
    tab.button(HOSTILE).click()
    expect(tab.page.get_by_role("dialog").get_by_role("img")).to_have_js_property("naturalWidth", ONE.width)


def test_history_editing_and_regenerating_keep_images_and_deleting_drops_them(tab, relay, context):
    attach(tab, as_file(ONE, "one.png"), as_file(TWO, "two.png"))
    tab.chat("")
    expect(tab.titles).to_have_text(["one.png"])
    expect_stored(tab, 2)
    [stored] = [text for name, text in tab.page.evaluate("Object.entries(localStorage)") if ":chat:" in name]
    question = json.loads(stored)["messages"][0]
    assert list(question) == ["role", "content", "pictures"]  # as in chats that earlier releases saved
    assert [list(one) for one in question["pictures"]] == [["id", "name"]] * 2
    tab.page.reload()
    expect(shown(tab).first).to_have_js_property("naturalWidth", ONE.width)
    tab.will_say("Again")
    tab.button("Regenerate").click()
    expect(tab.texts.last).to_have_text("Again")
    assert sent(relay) == [plain(ONE), plain(TWO)]
    for finish in (tab.button("Cancel"), tab.page.locator(".editor .primary")):
        tab.button("Edit message").click()
        tab.button("Remove one.png").click()
        tab.page.get_by_label("Edited message").fill("Edited")
        finish.click()
    expect_stored(tab, 1)
    assert sent(relay) == [plain(TWO), "Edited"]
    other = Tab(context, relay)
    attach(other, as_file(ONE))
    other.chat("Other")
    expect_stored(other, 2)
    expect(tab.titles).to_have_count(2)
    tab.delete("Edited")
    expect_stored(tab, 1)
    tab.titles.click()
    tab.chat("More")
    assert sent(relay) == [plain(ONE), "Other"]


def test_a_photo_is_sent_upright_and_smaller_and_what_is_clear_is_white(tab, relay):
    photo, exif = Image.new("RGB", (3000, 1500), "blue"), Image.Exif()
    photo.paste("red", (0, 0, 1500, 1500))
    exif[ExifTags.Base.Orientation] = 6  # the left side is the top
    attach(tab, as_file(photo, "photo.jpg", exif=exif), as_file(Image.new("RGBA", (5, 5))))
    tab.chat("")
    first, second = (opened(part["image_url"]["url"]) for part in relay.requests[-1]["messages"][0]["content"])
    assert (first.format, first.size, dict(first.getexif())) == ("JPEG", (1024, 2048), {})
    assert np.argmax([first.getpixel((500, y)) for y in (100, 1900)], axis=1).tolist() == [0, 2]
    assert plain(second) == plain(Image.new("RGB", (5, 5), "white"))


def test_a_file_that_is_no_image_is_named_and_a_refused_message_comes_back_whole(tab, relay):
    attach(tab, {"name": "notes.png", "mimeType": "image/png", "buffer": b"words"}, as_file(ONE))
    expect(tab.notices).to_have_text(["This browser cannot read notes.png as an image."])
    tab.send("x" * 600)
    expect(tab.notices).to_contain_text(["the prompt is too long"])
    expect(tab.input).to_have_value("x" * 600)
    expect(attached(tab)).to_have_count(1)
    tab.chat("Short")
    assert sent(relay) == [plain(ONE), "Short"]


def test_without_room_for_an_image_the_chat_is_saved_and_the_image_can_be_downloaded(tab, relay, context):
    quota = {"origin": relay.url.split("/under")[0], "quotaSize": 1}
    context.new_cdp_session(tab.page).send("Storage.overrideQuotaForOrigin", quota)
    attach(tab, as_file(ONE))
    tab.chat("Look")
    expect(tab.notices).to_contain_text(["images of 1 chat could not be saved"])
    (image,) = json.loads(tab.downloaded())[0]["messages"][0]["pictures"]
    assert (image["name"], plain(opened(image["url"]))) == ("a.png", plain(ONE))
    tab.chat("More")
    assert sent(relay) == [plain(ONE), "Look"]
    tab.page.on("dialog", lambda warning: warning.accept())
    tab.page.reload()
    expect(tab.texts).to_have_text(["Look", "Yes", "More", "Yes"])
    expect(tab.page.get_by_text("a.png is no longer stored")).to_be_visible()
    tab.chat("Still")
    assert relay.requests[-1]["messages"][0]["content"] == "Look"


def test_a_chat_without_room_keeps_its_images_until_there_is_some(tab):
    tab.chat("Old", "A reply that takes more room than the next chat, with the name of its image")
    tab.new_chat()
    tab.page.evaluate(FILL_STORAGE)
    attach(tab, as_file(ONE))
    tab.chat("New")
    expect(tab.notices).to_contain_text(["so 1 chat could not be saved"])
    assert plain(opened(json.loads(tab.downloaded())[0]["messages"][0]["pictures"][0]["url"])) == plain(ONE)
    tab.delete("Old")
    expect(tab.notices).to_have_count(0)
    expect_stored(tab, 1)
    tab.page.reload()
    expect(shown(tab)).to_have_js_property("naturalWidth", ONE.width)


def test_a_model_that_cannot_see_is_offered_no_images(context, tiny_server):
    with relaying(tiny_server) as relay:
        tab = Tab(context, relay)
        expect(tab.model).to_have_text("tiny")
        expect(tab.button("Attach images")).to_be_hidden()
        for kind in ("paste", "drop"):
            transfer(tab, kind, ONE)
            expect(tab.notices).to_have_text(["This model does not take images."])
            tab.button("Dismiss").click()
        expect(attached(tab)).to_have_count(0)
