// The messages of the open chat. The view follows a reply only while the reader is at the end.

import { byId } from "./dom.js";
import { ReplyView, UserView } from "./message.js";

const NEAR_END = 32; // pixels

const [scroller, list, jump] = ["scroller", "messages", "jump"].map(byId);
const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

export class Transcript {
  #chat = null;
  #views = [];
  #isFollowing = true;
  #lastTop = 0;

  constructor({ onEdit, onRegenerate }) {
    Object.assign(this, { onEdit, onRegenerate });
    jump.onclick = () => this.follow();
    scroller.onscroll = () => this.#noteScrolling();
    new ResizeObserver(() => this.#settle()).observe(scroller);
  }

  show(chat) {
    this.#noteScrolling(); // its event may not have come yet
    if (chat !== this.#chat) {
      this.#dropFrom(0);
      [this.#chat, this.#isFollowing] = [chat, true];
    }
    const messages = chat.shown;
    messages.forEach((message, at) => {
      if (this.#views[at]?.role !== message.role) this.#replaceFrom(at, message.role);
      this.#views[at].show(message, { isBusy: Boolean(chat.turn), isLast: at === messages.length - 1 });
    });
    this.#dropFrom(messages.length);
    byId("welcome").hidden = messages.length > 0;
    this.#settle();
  }

  /** The last message as it reads, without Markdown's marks. */
  get lastText() {
    return this.#views.at(-1).part(".text").innerText;
  }

  edit(at, draft) {
    this.#views[at].edit(draft);
  }

  follow() {
    this.#isFollowing = true;
    this.#settle();
  }

  #dropFrom(at) {
    for (const view of this.#views.splice(at)) view.element.remove();
  }

  #replaceFrom(at, role) {
    this.#dropFrom(at);
    const view =
      role === "user" ? new UserView((draft) => this.onEdit(at, draft)) : new ReplyView(() => this.onRegenerate(at));
    this.#views.push(view);
    list.append(view.element);
  }

  /** The least move upward lets go, so that a slow scroll is never pulled back. */
  #noteScrolling() {
    const moved = scroller.scrollTop - this.#lastTop;
    if (moved) this.#isFollowing = distanceToEnd() < (moved < 0 ? 2 : NEAR_END);
    this.#lastTop = scroller.scrollTop;
    jump.hidden = this.#isFollowing || distanceToEnd() < NEAR_END;
  }

  #settle() {
    if (this.#isFollowing) scroller.scrollTop = scroller.scrollHeight;
    this.#noteScrolling();
  }
}
