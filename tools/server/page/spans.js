// Markdown within a block: code, emphasis and links. It takes one pass, and no pattern may rescan the text.

import { node } from "./tree.js";

const MAX_OPEN = 16; // marks that wait for their partners; further ones are text
const PROTOCOLS = ["http:", "https:", "mailto:"];

const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<(?:https?|mailto):[^\s<>]+>|\bhttps?:\/\//g;
const TARGET = /\( ?(?:<([^<>\n]*)>|((?:[^\s()]|\([^\s()]*\))*))(?: "[^"\n]*")? ?\)/y;
const UNFINISHED_TARGET = /(?:\([^\s()]*)?$/y;
const BARE_ADDRESS = /(?:[^\s<>()`*"\u3000-\u303f\uff00-\uffef]|\([^\s<>()]*\))*/y;

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text);
}

/** Null unless the address is whole and of a harmless kind. */
function link(address, children) {
  let url;
  try {
    url = new URL(address);
  } catch {
    return null;
  }
  if (!PROTOCOLS.includes(url.protocol)) return null;
  return node("a", children, { href: url.href, target: "_blank", rel: "noopener noreferrer" });
}

/** Whether a run of marks clings to the character `inner`, by CommonMark's rule of flanking. */
function clings(inner, outer) {
  return /\S/.test(inner) && (!/[\p{P}\p{S}]/u.test(inner) || /[\s\p{P}\p{S}\p{sc=Han}\p{sc=Hira}]/u.test(outer));
}

function canPair(opener, closer) {
  if (opener.mark[0] !== closer.mark[0]) return false;
  const [first, second] = [opener.mark.length, closer.mark.length];
  // CommonMark's rule of three, which lets *a**b**c* nest.
  return !(opener.closes || closer.opens) || (first + second) % 3 !== 0 || first === 3;
}

function joined(nodes) {
  const result = [];
  for (const one of nodes) {
    if (typeof one === "string" && typeof result.at(-1) === "string") result[result.length - 1] += one;
    else if (one) result.push(one);
  }
  return result;
}

class Spans {
  nodes = [];
  open = []; // each has the `index` in `nodes` of the text that is left of its mark
  at = 0;

  constructor(text, isGrowing) {
    this.text = text;
    this.isGrowing = isGrowing;
    this.lastTicks = new Map(); // where the last run of backticks of each length begins
    for (const run of text.matchAll(/`+/g)) this.lastTicks.set(run[0].length, run.index);
  }

  read() {
    for (let found; (found = matchAt(MARK, this.text, this.at)); ) {
      const [mark] = found;
      this.nodes.push(this.text.slice(this.at, found.index));
      this.at = found.index + mark.length;
      if (mark[0] === "\\") this.nodes.push(mark[1]);
      else if (mark[0] === "`") this.code(mark);
      else if (mark[0] === "<") this.nodes.push(this.address(mark.slice(1, -1)) ?? mark);
      else if (mark[0] === "h") this.bareAddress(mark);
      else if (mark === "]") this.endLabel();
      else if (mark.endsWith("[")) this.begin({ mark, isLabel: true }, mark);
      else this.emphasis(mark);
    }
    this.nodes.push(this.text.slice(this.at));
    if (this.isGrowing) this.closeAll();
    return joined(this.nodes);
  }

  begin(opener, text) {
    if (this.open.length < MAX_OPEN) this.open.push({ ...opener, index: this.nodes.length });
    this.nodes.push(text);
  }

  /** Removes and returns all that follows an open mark. */
  takeAfter(opener) {
    this.open.length = this.open.indexOf(opener) + 1;
    return joined(this.nodes.splice(opener.index + 1));
  }

  code(ticks) {
    const start = this.at;
    let end = this.text.length;
    if (this.lastTicks.get(ticks.length) >= start) {
      const runs = /`+/g;
      runs.lastIndex = start;
      while (runs.exec(this.text)[0] !== ticks);
      end = runs.lastIndex - ticks.length;
    } else if (!this.isGrowing) {
      this.nodes.push(ticks);
      return;
    }
    this.at = end + ticks.length;
    const code = this.text.slice(start, end).replaceAll("\n", " ");
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    if (code) this.nodes.push(node("code", [isPadded ? code.slice(1, -1) : code]));
  }

  get label() {
    return this.open.findLast((opener) => opener.isLabel);
  }

  address(text) {
    return this.label ? null : link(text, [text]);
  }

  bareAddress(scheme) {
    let address = scheme + (this.label ? "" : matchAt(BARE_ADDRESS, this.text, this.at)[0]);
    while (".,:;!?'_~".includes(address.at(-1))) address = address.slice(0, -1);
    this.at += address.length - scheme.length;
    this.nodes.push(this.address(address) ?? address);
  }

  /** An image is a link too, so that nothing loads unasked. */
  endLabel() {
    const { label } = this;
    const target = label && matchAt(TARGET, this.text, this.at);
    let made = target && link(target[1] ?? target[2], []);
    if (made) {
      this.at += target[0].length;
    } else if (label && this.isGrowing && matchAt(UNFINISHED_TARGET, this.text, this.at)) {
      made = node("span");
      this.at = this.text.length;
    } else {
      this.open = this.open.filter((opener) => opener !== label);
      this.nodes.push("]");
      return;
    }
    const children = this.takeAfter(label);
    this.nodes[label.index] = { ...made, children: children.length ? children : [made.attributes.href ?? ""] };
    this.open = this.open.filter((opener) => !opener.isLabel); // a link cannot hold another
  }

  emphasis(mark) {
    const [before, after] = [this.text[this.at - mark.length - 1] ?? " ", this.text[this.at] ?? " "];
    const isValid = mark[0] === "~" ? mark.length === 2 : mark.length <= 3;
    const inWord = (letter) => mark[0] === "_" && /[\p{L}\p{N}]/u.test(letter);
    const opens = isValid && clings(after, before) && !inWord(before);
    const closes = isValid && clings(before, after) && !inWord(after);
    const run = { mark, opens, closes };
    const last = this.open.at(-1)?.mark ?? "";
    const isAtTip = this.isGrowing && this.at === this.text.length;
    if (isAtTip && last.startsWith(mark)) return; // perhaps half of its closing mark, which `closeAll` supplies
    let left = mark.length;
    while (closes && left) {
      const opener = this.open.findLast((one) => canPair(one, run));
      if (!opener) break;
      left -= this.close(opener, left);
    }
    if (left && opens) this.begin(run, mark.slice(0, left));
    else if (!isAtTip) this.nodes.push(mark.slice(0, left));
  }

  /** Returns how many characters of each mark it used. */
  close(opener, most) {
    const unused = this.nodes[opener.index];
    const used = Math.min(2, most, unused.length);
    const tag = unused[0] === "~" ? "del" : used === 2 ? "strong" : "em";
    const children = this.takeAfter(opener);
    this.nodes.push(node(tag, children));
    this.nodes[opener.index] = unused.slice(used);
    if (used === unused.length) this.open.pop();
    return used;
  }

  /** Shows emphasis whose end has yet to arrive. A mark inside a word, as in 2*3, may never get one. */
  closeAll() {
    for (let opener; (opener = this.open.findLast((one) => one.opens && !one.closes)); ) this.close(opener, 2);
  }
}

/** `isGrowing` says that more of the text is on its way. */
export function spans(text, isGrowing) {
  return new Spans(text, isGrowing).read();
}
