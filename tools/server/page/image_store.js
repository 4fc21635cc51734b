// The chats' images, as data URLs. A message has only their ids and names. The images are in IndexedDB, so that
// they never take the room of a chat's text.

import { PREFIX } from "./storage.js";

// The database, its store and a message's field are all named "pictures". Saved chats depend on that.
const STORE = "pictures";

const loaded = new Map(); // by id
const states = new Map(); // of those that this tab has tried to store: "saving", "saved" or "unsaved"
let database = null;

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(`${PREFIX}${STORE}`);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE);
    request.onsuccess = () => resolve(Object.assign(request.result, { onclose: () => (database = null) }));
    request.onerror = () => reject(request.error);
  });
}

/** Resolves to the result of the request that `action` returns, once the transaction has succeeded. */
async function transact(mode, action) {
  const transaction = (await (database ??= connect())).transaction(STORE, mode);
  const request = action(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const imagesOf = (messages) => messages.flatMap((message) => message.pictures ?? []);
export const isUnsaved = ({ id }) => states.get(id) === "unsaved";
export const isAtRisk = ({ id }) => states.has(id) && states.get(id) !== "saved";

/** It is only in memory until it is saved. */
export function hold(id, url) {
  loaded.set(id, url);
}

/** Resolves to null if the image is gone. */
export async function urlOf({ id }) {
  const url = loaded.get(id) ?? (await transact("readonly", (store) => store.get(id)).catch(() => null));
  if (typeof url !== "string" || !url.startsWith("data:image/")) return null;
  hold(id, url);
  return url;
}

/** Stores those that are missing, which another tab may have caused by deleting their chat. */
export async function save(images) {
  const own = images.map(({ id }) => id).filter((id) => loaded.has(id));
  for (const id of own) if (!states.has(id)) states.set(id, "saving");
  for (const id of own) {
    try {
      const isStored = await transact("readonly", (store) => store.count(id));
      if (!isStored) await transact("readwrite", (store) => store.put(loaded.get(id), id));
      states.set(id, "saved");
    } catch {
      states.set(id, "unsaved");
    }
  }
}

export async function keepOnly(isUsed) {
  const removeOthers = (store) => {
    const request = store.getAllKeys();
    request.onsuccess = () => request.result.forEach((id) => isUsed(id) || store.delete(id));
    return request;
  };
  await transact("readwrite", removeOthers).catch(() => {});
}

/** The messages, with each image's data URL in place of its id. */
export function withUrls(messages) {
  const filled = async (image) => ({ name: image.name, url: await urlOf(image) });
  const whole = async (message) => ({ ...message, pictures: await Promise.all(message.pictures.map(filled)) });
  return Promise.all(messages.map((message) => (message.pictures ? whole(message) : message)));
}
