// Small helpers for the document.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Writing the same text again would drop a selection, and make a screen reader repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** For screen readers. */
export function announce(text) {
  byId("announcer").replaceChildren(text);
}

/** On a touch screen, focus would raise the keyboard over the reply. */
export function focusUnlessTouch(element) {
  if (!isTouchScreen()) element.focus();
}

/** Enter submits the form, unless it confirms an input method's text or the keyboard has no Shift+Enter. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari ends composing before this event
    if (event.key !== "Enter" || event.shiftKey || isComposing || isTouchScreen()) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export function fitToText(textarea) {
  const { form } = textarea;
  form.style.minHeight = `${form.offsetHeight}px`; // or measuring would move the conversation
  textarea.style.height = "0";
  textarea.style.height = `${textarea.scrollHeight}px`;
  form.style.minHeight = "";
}

/** Resolves to whether the user agreed. */
export function confirmDeleting(what) {
  const dialog = byId("confirm");
  byId("confirm-what").textContent = what;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "delete");
  });
}
