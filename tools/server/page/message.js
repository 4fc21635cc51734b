// The views of the two kinds of message.

import { fitToText, fromTemplate, setText, submitOnEnter } from "./dom.js";
import { copy } from "./exporting.js";
import { markdown } from "./markdown.js";
import { Thumbnails } from "./thumbnails.js";
import { patch } from "./tree.js";

const FINISH_NOTES = new Map([
  ["stopped", "Stopped"],
  ["length", "Cut off at the token limit or the end of the context"],
  [undefined, "Unfinished"],
]);

/** Returns a function that shows Markdown in `element`. */
function markdownIn(element) {
  let shown = { trees: [] };
  element.onclick = ({ target }) => {
    if (target.matches(".copy")) copy(target.closest(".code").querySelector("code").textContent, target);
  };
  return (text, isGrowing) => {
    if (text === shown.text && isGrowing === shown.isGrowing) return;
    const trees = markdown(text, isGrowing);
    patch(element, shown.trees, trees);
    shown = { text, isGrowing, trees };
  };
}

function summary({ content, reasoning, tokens, speed, ending }, isGrowing) {
  const parts = [];
  if (Number.isInteger(tokens)) parts.push(`${tokens} ${tokens === 1 ? "token" : "tokens"}`);
  if (Number.isFinite(speed) && speed > 0) parts.push(`${speed.toFixed(1)} tokens/s`);
  if (!isGrowing) parts.push(FINISH_NOTES.get(ending) ?? (content || reasoning ? "" : "Empty reply"));
  return parts.filter(Boolean).join(" · ");
}

class MessageView {
  constructor(role) {
    this.role = role;
    this.element = fromTemplate(role);
    this.part(".actions .copy").onclick = ({ target }) => copy(this.message.content || this.message.reasoning, target);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }
}

export class UserView extends MessageView {
  constructor(onEdit) {
    super("user");
    const [editor, input] = [this.part(".editor"), this.part("textarea")];
    const cancel = () => {
      this.#showEditor(false);
      this.part(".edit").focus();
    };
    this.thumbnails = new Thumbnails(this.part(":scope > .images"));
    this.edited = new Thumbnails(this.part(".editor .images"), () => input.focus());
    submitOnEnter(input);
    input.oninput = () => fitToText(input);
    this.part(".edit").onclick = () => this.edit({ content: this.message.content, images: this.message.pictures });
    this.part(".cancel").onclick = cancel;
    editor.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) cancel();
    };
    editor.onsubmit = (event) => {
      event.preventDefault();
      const { images } = this.edited;
      if (this.part(".primary").disabled || !(input.value.trim() || images.length)) return;
      this.#showEditor(false);
      onEdit({ content: input.value, images });
    };
  }

  show(message, { isBusy }) {
    this.message = message;
    setText(this.part(".text"), message.content);
    this.thumbnails.show(message.pictures);
    this.part(".actions .copy").hidden = !message.content;
    this.part(".edit").disabled = this.part(".primary").disabled = isBusy;
  }

  edit({ content, images }) {
    const input = this.part("textarea");
    this.#showEditor(true);
    this.edited.show(images);
    input.value = content;
    fitToText(input);
    input.focus();
  }

  #showEditor(isEditing) {
    this.part(".editor").hidden = !isEditing;
    this.part(".text").hidden = this.part(".actions").hidden = this.thumbnails.list.hidden = isEditing;
  }
}

export class ReplyView extends MessageView {
  constructor(onRegenerate) {
    super("assistant");
    this.parts = Object.fromEntries(
      ["reasoning", "text", "summary", "regenerate"].map((name) => [name, this.part(`.${name}`)]),
    );
    this.showReasoning = markdownIn(this.part(".reasoning .markdown"));
    this.showContent = markdownIn(this.parts.text);
    this.parts.regenerate.onclick = onRegenerate;
  }

  show(message, { isBusy, isLast }) {
    const { reasoning, regenerate } = this.parts;
    const isGrowing = isBusy && isLast;
    const isThinking = isGrowing && !message.content;
    this.message = message;
    this.element.setAttribute("aria-busy", isGrowing);
    this.element.classList.toggle("waiting", isThinking && !message.reasoning);
    reasoning.hidden = !message.reasoning;
    setText(reasoning.firstElementChild, isThinking ? "Thinking…" : "Reasoning");
    this.showReasoning(message.reasoning ?? "", isThinking);
    this.showContent(message.content, isGrowing);
    setText(this.parts.summary, summary(message, isGrowing));
    regenerate.hidden = !isLast || isBusy;
  }
}
