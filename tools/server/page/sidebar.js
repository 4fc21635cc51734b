// The list of chats. On a narrow screen it is a popover.

import { byId } from "./dom.js";
import { node, patch } from "./tree.js";

const [sidebar, list] = [byId("sidebar"), byId("chats")];

function entry(chat, isOpen) {
  const link = node("a", [chat.title], { href: `#${chat.id}`, dir: "auto", ...(isOpen && { "aria-current": "page" }) });
  const labels = { "aria-label": `Delete ${chat.title}`, title: "Delete" };
  return node("li", [link, node("button", [], { class: "icon delete", "data-id": chat.id, ...labels })]);
}

export class Sidebar {
  #entries = [];

  constructor({ onOpen, onDelete }) {
    sidebar.onclick = (event) => {
      const link = event.target.closest("a");
      if (event.target.matches(".delete")) onDelete(event.target.dataset.id);
      if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      if (sidebar.matches(":popover-open")) sidebar.hidePopover();
      onOpen(link.hash.slice(1));
    };
  }

  show(chats, open) {
    const entries = chats.map((chat) => entry(chat, chat === open));
    patch(list, this.#entries, entries);
    this.#entries = entries;
  }
}
