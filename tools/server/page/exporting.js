// Takes text out of the page: to the clipboard, or to a file.

import { announce } from "./dom.js";
import { notify } from "./notices.js";

const COPIED_MS = 1500;

/** Plain HTTP from another machine has no `navigator.clipboard`. */
function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}

export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    if (!copyByCommand(text)) return notify("error", "The browser did not allow copying.");
  }
  announce("Copied");
  button.classList.add("done");
  setTimeout(() => button.classList.remove("done"), COPIED_MS);
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
