// Plain descriptions of elements, and the one place where they become DOM nodes. A string is always text.

export function node(tag, children = [], attributes = {}) {
  return { tag, children, attributes };
}

export function build(tree) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const element = document.createElement(tree.tag);
  for (const [name, value] of Object.entries(tree.attributes)) element.setAttribute(name, value);
  for (const child of tree.children) element.append(build(child));
  return element;
}

function isSameElement(old, tree) {
  return old.tag && old.tag === tree.tag && JSON.stringify(old.attributes) === JSON.stringify(tree.attributes);
}

/** Turns `parent`'s children from `before` to `after`. What stays keeps its selection, focus and scroll position. */
export function patch(parent, before, after) {
  const present = [...parent.childNodes];
  after.forEach((tree, at) => {
    const old = before[at];
    if (old === tree) return;
    if (old === undefined) parent.append(build(tree));
    else if (isSameElement(old, tree)) patch(present[at], old.children, tree.children);
    else if (typeof old === "string" && tree.startsWith?.(old)) present[at].appendData(tree.slice(old.length));
    else present[at].replaceWith(build(tree));
  });
  for (const extra of present.slice(after.length)) extra.remove();
}
