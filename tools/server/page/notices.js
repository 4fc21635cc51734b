// Messages above the composer. There is at most one of each kind.

import { byId, fromTemplate } from "./dom.js";
import { build, node } from "./tree.js";

const notices = new Map();

/** `actions` has a function for each button's label. A notice that was closed stays so until it is withdrawn. */
export function warn(kind, text, actions = {}) {
  if (notices.get(kind)?.text === text) return;
  withdraw(kind);
  const element = fromTemplate("notice");
  element.dataset.kind = kind;
  element.querySelector("p").textContent = text;
  const close = element.querySelector(".close");
  close.onclick = () => element.remove();
  for (const [label, onclick] of Object.entries(actions)) {
    close.before(Object.assign(build(node("button", [label], { type: "button" })), { onclick }));
  }
  byId("notices").append(element);
  notices.set(kind, { text, element });
}

/** For an event, which is shown each time that it happens. */
export function notify(kind, text) {
  withdraw(kind);
  warn(kind, text);
}

export function withdraw(kind) {
  notices.get(kind)?.element.remove();
  notices.delete(kind);
}
