// A row of pictures. A click enlarges one.

import { urlOf } from "./album.js";
import { byId, fromTemplate } from "./dom.js";

const viewer = byId("viewer");
viewer.onclick = () => viewer.close();

function enlarge(image) {
  viewer.querySelector("img")?.remove();
  viewer.prepend(image.cloneNode());
  viewer.showModal();
}

export class Thumbnails {
  pictures = [];

  /** With `onRemove`, each has a button that takes it out of `pictures`. */
  constructor(list, onRemove) {
    Object.assign(this, { list, onRemove });
  }

  show(pictures = []) {
    const ids = (some) => some.map(({ id }) => id).join();
    if (ids(pictures) !== ids(this.pictures)) this.list.replaceChildren(...pictures.map((one) => this.#item(one)));
    this.pictures = pictures;
  }

  #item(picture) {
    const item = fromTemplate("thumbnail");
    const [open, image, gone, remove] = [".open", "img", ".gone", ".close"].map((part) => item.querySelector(part));
    image.alt = open.title = picture.name;
    open.onclick = () => enlarge(image);
    remove.hidden = !this.onRemove;
    remove.setAttribute("aria-label", `Remove ${picture.name}`);
    remove.onclick = () => {
      this.show(this.pictures.filter(({ id }) => id !== picture.id));
      this.onRemove();
    };
    urlOf(picture).then((url) => {
      if (url) image.src = url;
      else Object.assign(gone, { hidden: false, textContent: `${picture.name} is no longer stored` });
      open.hidden = !url;
    });
    return item;
  }
}
