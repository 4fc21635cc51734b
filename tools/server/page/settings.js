// The settings dialog. Its numeric fields have the request's names, and an empty one is not sent.

import { byId } from "./dom.js";
import { notify, withdraw } from "./notices.js";
import * as storage from "./storage.js";

const NAME = "settings";

const [dialog, form] = [byId("settings"), byId("settings-form")];
const fields = [...form.elements].filter((field) => field.name);
const isNumeric = (field) => field.type === "number";

function areValid(values) {
  const fits = (field) => [isNumeric(field) ? "number" : "string", "undefined"].includes(typeof values[field.name]);
  return values?.constructor === Object && fields.every(fits);
}

function collect(valueOf) {
  return Object.fromEntries(fields.map((field) => [field.name, valueOf(field)]));
}

function describeDefault(name, value) {
  if (name === "max_tokens" && value < 0) return "no limit";
  if (name === "seed" && (value < 0 || value === 2 ** 32 - 1)) return "random";
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(6))); // it may have been a 32-bit float
}

export class Settings {
  values = {};
  #stored = null;

  constructor(onSave) {
    this.refresh();
    byId("open-settings").onclick = () => this.open();
    byId("cancel-settings").onclick = () => dialog.close();
    byId("reset-settings").onclick = () => this.#fill({ key: form.elements.key.value });
    form.onsubmit = () => {
      this.#save();
      onSave();
    };
  }

  /** Takes in what another tab has stored. */
  refresh() {
    const stored = storage.read(NAME);
    if (stored === this.#stored) return;
    this.#stored = stored;
    const values = storage.parsed(stored ?? "{}");
    if (areValid(values)) this.values = collect((field) => values[field.name]);
    else notify(NAME, "The saved settings are damaged and were not loaded. Saving new ones replaces them.");
  }

  open(keyProblem = "") {
    byId("key-problem").textContent = keyProblem;
    if (!dialog.open) {
      this.#fill(this.values);
      dialog.showModal();
    }
    if (keyProblem) form.elements.key.focus();
  }

  askForKey() {
    this.open(this.values.key ? "The server refused this API key." : "This server needs an API key.");
  }

  showDefaults(defaults) {
    for (const field of fields.filter(isNumeric)) {
      const value = defaults[field.name];
      if (typeof value === "number") field.placeholder = describeDefault(field.name, value);
    }
  }

  #fill(values) {
    for (const field of fields) field.value = values[field.name] ?? "";
  }

  #save() {
    const valueOf = (field) => (isNumeric(field) ? field.valueAsNumber : field.value.trim());
    this.values = collect((field) => (field.value.trim() ? valueOf(field) : undefined));
    withdraw(NAME);
    if (!storage.write(NAME, JSON.stringify(this.values))) {
      notify(NAME, "The browser's storage is full or blocked, so these settings last only until this tab closes.");
    }
    this.#stored = storage.read(NAME);
  }
}
