// The browser's local storage, which may be full or switched off. Servers under different prefixes keep apart.

export const PREFIX = `pyllama:${location.pathname}:`;

export function newId() {
  return [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
}

function attempt(action, otherwise) {
  try {
    return action();
  } catch {
    return otherwise;
  }
}

export const read = (name) => attempt(() => localStorage.getItem(PREFIX + name), null);
export const remove = (name) => attempt(() => localStorage.removeItem(PREFIX + name));
export const parsed = (text) => attempt(() => JSON.parse(text), null);

/** Returns whether the text was stored. */
export function write(name, text) {
  return attempt(() => (localStorage.setItem(PREFIX + name, text), true), false);
}

export function names() {
  const keys = attempt(() => Object.keys(localStorage), []);
  return keys.filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
}

// The unsent message belongs to one tab.
export const readDraft = () => attempt(() => sessionStorage.getItem(`${PREFIX}draft`), null) ?? "";
export const writeDraft = (text) => attempt(() => sessionStorage.setItem(`${PREFIX}draft`, text));
