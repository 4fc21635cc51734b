// The box where a message is typed, with its images and the buttons to send and to stop.

import { listenForFiles, imageFrom } from "./attaching.js";
import { announce, byId, fitToText, focusUnlessTouch, submitOnEnter } from "./dom.js";
import { notify, withdraw } from "./notices.js";
import { readDraft, writeDraft } from "./storage.js";
import { Thumbnails } from "./thumbnails.js";

const [form, input, send, stop, attach] = ["composer", "input", "send", "stop", "attach"].map(byId);

export class Composer {
  #attached = new Thumbnails(byId("attached"), () => {
    this.#changed();
    this.focus();
  });
  #reading = 0; // sets of files, which a message must wait for

  constructor({ onSend, onStop }) {
    listenForFiles(
      (files) => this.#attach(files),
      () => !attach.hidden,
    );
    this.#set(readDraft());
    submitOnEnter(input);
    input.oninput = () => this.#changed();
    addEventListener("resize", () => fitToText(input));
    stop.onclick = onStop;
    form.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) onStop();
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      if (send.hidden || send.disabled) return;
      const draft = { content: input.value, images: this.#attached.images };
      withdraw("image");
      this.#attached.show([]);
      this.#set("");
      onSend(draft);
    };
  }

  get hasImages() {
    return this.#attached.images.length > 0;
  }

  allowImages(isAllowed) {
    attach.hidden = !isAllowed;
  }

  focus() {
    focusUnlessTouch(input);
  }

  showBusy(isBusy) {
    if (document.activeElement === (isBusy ? send : stop)) this.focus();
    [send.hidden, stop.hidden] = [isBusy, !isBusy];
  }

  /** Puts an unanswered message back, before whatever has been typed since. */
  restore({ content, images }) {
    this.#attached.show([...images, ...this.#attached.images]);
    this.#set([content, input.value].filter(Boolean).join("\n\n"));
  }

  async #attach(files) {
    if (attach.hidden) return notify("image", "This model does not take images.");
    const unread = [];
    withdraw("image");
    this.#reading++;
    this.#changed();
    for (const file of files) {
      const image = await imageFrom(file).catch(() => null);
      if (image) this.#attached.show([...this.#attached.images, image]);
      else unread.push(file.name);
    }
    this.#reading--;
    this.#changed();
    if (unread.length) notify("image", `This browser cannot read ${unread.join(", ")} as an image.`);
    if (unread.length < files.length) announce("Attached");
    this.focus();
  }

  #set(text) {
    input.value = text;
    this.#changed();
  }

  #changed() {
    send.disabled = this.#reading > 0 || !(input.value.trim() || this.hasImages);
    fitToText(input);
    writeDraft(input.value);
  }
}
