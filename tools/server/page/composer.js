// The box where a message is typed, with the buttons to send and to stop.

import { byId, fitToText, focusUnlessTouch, submitOnEnter } from "./dom.js";
import { readDraft, writeDraft } from "./storage.js";

const [form, input, send, stop] = ["composer", "input", "send", "stop"].map(byId);

export class Composer {
  constructor({ onSend, onStop }) {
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
      const text = input.value;
      if (send.hidden || !text.trim()) return;
      this.#set("");
      onSend(text);
    };
  }

  focus() {
    focusUnlessTouch(input);
  }

  showBusy(isBusy) {
    if (document.activeElement === (isBusy ? send : stop)) this.focus();
    [send.hidden, stop.hidden] = [isBusy, !isBusy];
  }

  /** Puts an unanswered message back, before whatever has been typed since. */
  restore(text) {
    this.#set(input.value ? `${text}\n\n${input.value}` : text);
  }

  #set(text) {
    input.value = text;
    this.#changed();
  }

  #changed() {
    send.disabled = !input.value.trim();
    fitToText(input);
    writeDraft(input.value);
  }
}
