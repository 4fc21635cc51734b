// A row of images. A click enlarges one.

import { urlOf } from "./image_store.js";
import { byId, fromTemplate } from "./dom.js";

const viewer = byId("viewer");
viewer.onclick = () => viewer.close();

function enlarge(img) {
  viewer.querySelector("img")?.remove();
  viewer.prepend(img.cloneNode());
  viewer.showModal();
}

export class Thumbnails {
  images = [];

  /** With `onRemove`, each has a button that takes it out of `images`. */
  constructor(list, onRemove) {
    Object.assign(this, { list, onRemove });
  }

  show(images = []) {
    const ids = (some) => some.map(({ id }) => id).join();
    if (ids(images) !== ids(this.images)) this.list.replaceChildren(...images.map((one) => this.#item(one)));
    this.images = images;
  }

  #item(image) {
    const item = fromTemplate("thumbnail");
    const [open, img, gone, remove] = [".open", "img", ".gone", ".close"].map((part) => item.querySelector(part));
    img.alt = open.title = image.name;
    open.onclick = () => enlarge(img);
    remove.hidden = !this.onRemove;
    remove.setAttribute("aria-label", `Remove ${image.name}`);
    remove.onclick = () => {
      this.show(this.images.filter(({ id }) => id !== image.id));
      this.onRemove();
    };
    urlOf(image).then((url) => {
      if (url) img.src = url;
      else Object.assign(gone, { hidden: false, textContent: `${image.name} is no longer stored` });
      open.hidden = !url;
    });
    return item;
  }
}
