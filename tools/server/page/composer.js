// The box where a message is typed, with its pictures and the buttons to send and to stop.

import { listenForFiles, pictureFrom } from "./attaching.js";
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
      const draft = { content: input.value, pictures: this.#attached.pictures };
      withdraw("picture");
      this.#attached.show([]);
      this.#set("");
      onSend(draft);
    };
  }

  get hasPictures() {
    return this.#attached.pictures.length > 0;
  }

  allowPictures(isAllowed) {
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
  restore({ content, pictures }) {
    this.#attached.show([...pictures, ...this.#attached.pictures]);
    this.#set([content, input.value].filter(Boolean).join("\n\n"));
  }

  async #attach(files) {
    if (attach.hidden) return notify("picture", "This model does not take pictures.");
    const unread = [];
    withdraw("picture");
    this.#reading++;
    this.#changed();
    for (const file of files) {
      const picture = await pictureFrom(file).catch(() => null);
      if (picture) this.#attached.show([...this.#attached.pictures, picture]);
      else unread.push(file.name);
    }
    this.#reading--;
    this.#changed();
    if (unread.length) notify("picture", `This browser cannot read ${unread.join(", ")} as a picture.`);
    if (unread.length < files.length) announce("Attached");
    this.focus();
  }

  #set(text) {
    input.value = text;
    this.#changed();
  }

  #changed() {
    send.disabled = this.#reading > 0 || !(input.value.trim() || this.hasPictures);
    fitToText(input);
    writeDraft(input.value);
  }
}
