// Takes images into the page: from the button, the clipboard, or a drop.

import { hold } from "./image_store.js";
import { byId } from "./dom.js";
import { newId } from "./storage.js";

const MAX_SCALED_SIDE = 2048; // pixels; each request carries all of a chat's images
const LONGEST_PNG = 500_000; // characters of its URL
const JPEG_QUALITY = 0.85;

/** Upright, on white and without metadata, in a format that the server reads. It throws if the browser cannot. */
export async function imageFrom(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_SCALED_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  const exact = file.type !== "image/jpeg" && canvas.toDataURL("image/png");
  const id = newId();
  hold(id, exact && exact.length <= LONGEST_PNG ? exact : canvas.toDataURL("image/jpeg", JPEG_QUALITY));
  return { id, name: file.name };
}

/** `isWanted` says whether to invite a drop. One is always taken, or the browser would leave the page for the file. */
export function listenForFiles(onFiles, isWanted) {
  const [chooser, invitation] = [byId("files"), byId("drop")];
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  let depth = 0; // of elements that the drag has entered and not left
  const setDepth = (next) => {
    depth = Math.max(next, 0);
    invitation.hidden = !(depth && isWanted());
  };
  byId("attach").onclick = () => chooser.click();
  chooser.onchange = () => {
    onFiles([...chooser.files]);
    chooser.value = ""; // or the same file could not be chosen again
  };
  addEventListener("paste", ({ clipboardData: { files, types } }) => {
    const isText = types.includes("text/plain") && !isWanted(); // office programs copy an image of the text too
    if (files.length && !isText && !document.querySelector("dialog[open]")) onFiles([...files]);
  });
  addEventListener("dragenter", (event) => hasFiles(event) && setDepth(depth + 1));
  addEventListener("dragleave", (event) => hasFiles(event) && setDepth(depth - 1));
  addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    setDepth(0);
    onFiles([...event.dataTransfer.files]);
  });
}
