// The conversations. Each is stored under its own name, so tabs that work on different ones never meet.

import * as imageStore from "./image_store.js";
import * as storage from "./storage.js";

const PREFIX = "chat:";
const TITLE_LENGTH = 80;

function isMessage(message) {
  const images = message?.pictures ?? [];
  if (!Array.isArray(images)) return false;
  const texts = [message?.content, message?.reasoning ?? "", ...images.flatMap((one) => [one?.id, one?.name])];
  return ["user", "assistant"].includes(message?.role) && texts.every((text) => typeof text === "string");
}

function isChat(data) {
  return [data?.messages, data?.changes].every(Array.isArray) && data.messages.length && data.messages.every(isMessage);
}

export class Chat {
  id = storage.newId();
  messages = []; // each has a role and content; a user's may have `pictures`; a reply has reasoning, tokens, speed and ending
  updated = Date.now();
  changes = []; // an id for each turn that led here, from any tab
  ownChange = null; // the last that this tab made
  stored = null; // the text that this tab last read or wrote
  isUnsaved = false;
  turn = null; // while a reply is being made

  get shown() {
    return this.turn?.messages ?? this.messages;
  }

  get images() {
    return imageStore.imagesOf(this.messages);
  }

  change(messages) {
    if (messages === this.messages) return;
    this.ownChange = storage.newId();
    Object.assign(this, { messages, changes: [...this.changes, this.ownChange] });
  }

  get title() {
    const [first] = this.shown;
    const start = (first?.content.trim() || first?.pictures?.[0]?.name || "").slice(0, 2 * TITLE_LENGTH);
    return [...start.replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("") || "New chat";
  }
}

export class Chats {
  #byId = new Map();
  damaged = new Map(); // the stored text of each chat that cannot be read, which is left as it is

  /** `onFork` is called when a chat has become two, and `onImagesSaved` once that has succeeded or failed. */
  constructor({ onFork, onImagesSaved }) {
    Object.assign(this, { onFork, onImagesSaved });
    this.refresh();
  }

  get all() {
    return [...this.#byId.values()].filter((chat) => chat.shown.length).sort((a, b) => b.updated - a.updated);
  }

  get unsaved() {
    return this.all.filter((chat) => chat.isUnsaved);
  }

  /** Those whose text is stored, but not all of their images. */
  get partlySaved() {
    return this.all.filter((chat) => !chat.isUnsaved && chat.images.some(imageStore.isUnsaved));
  }

  find(id) {
    return this.#byId.get(id);
  }

  add(chat) {
    this.#byId.set(chat.id, chat);
  }

  /** Takes in what other tabs have stored, except over changes that only this tab has. */
  refresh() {
    const ids = storage.names().flatMap((name) => (name.startsWith(PREFIX) ? [name.slice(PREFIX.length)] : []));
    this.damaged.clear();
    for (const id of new Set([...ids, ...this.#byId.keys()])) {
      const chat = this.find(id) ?? Object.assign(new Chat(), { id });
      const stored = storage.read(PREFIX + id);
      if (stored === chat.stored || chat.turn || chat.isUnsaved) continue;
      const data = storage.parsed(stored);
      if (stored !== null && chat.ownChange && !(isChat(data) && data.changes.includes(chat.ownChange))) {
        this.save(chat); // storage has no locks, so a tab that saved at the same moment may have won
      } else if (isChat(data)) {
        const { messages, changes } = data;
        this.add(Object.assign(chat, { messages, changes, updated: Number(data.updated) || 0, stored }));
      } else {
        this.#byId.delete(id);
        if (stored !== null) this.damaged.set(id, stored);
      }
    }
  }

  /** If another tab has changed the same chat, this version gets a new id, so that both are kept. */
  save(chat) {
    if (this.find(chat.id) !== chat) return; // it was deleted here
    const present = storage.read(PREFIX + chat.id);
    const isContested = present !== null && present !== chat.stored;
    if (isContested) {
      this.#byId.delete(chat.id);
      this.add(Object.assign(chat, { id: storage.newId(), stored: null }));
    }
    const text = JSON.stringify({ updated: chat.updated, changes: chat.changes, messages: chat.messages });
    chat.isUnsaved = !storage.write(PREFIX + chat.id, text);
    if (!chat.isUnsaved) {
      chat.stored = text;
      this.#saveImages(chat);
    }
    if (isContested) {
      this.refresh();
      this.onFork();
    }
  }

  delete(id) {
    this.find(id)?.turn?.stop();
    this.#byId.delete(id);
    this.damaged.delete(id);
    storage.remove(PREFIX + id);
    for (const chat of this.unsaved) this.save(chat); // there may be room now
    this.dropUnusedImages();
  }

  /** Storage is searched as text, so that the images of other tabs' chats and of damaged ones stay. */
  async dropUnusedImages() {
    let texts = null;
    await imageStore.keepOnly((id) => (texts ??= storage.names().map(storage.read)).some((text) => text?.includes(id)));
    for (const chat of this.partlySaved) this.#saveImages(chat);
  }

  #saveImages({ images }) {
    if (images.length) imageStore.save(images).then(this.onImagesSaved);
  }
}
