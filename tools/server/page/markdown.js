// Markdown's blocks. A line is read a fixed number of times at each level, and the levels are limited.

import { spans } from "./spans.js";
import { node } from "./tree.js";

const MAX_DEPTH = 12; // of lists and quotes; deeper marks are text
const MAX_COLUMNS = 64;

// These match a line without its indentation.
const FENCE = /^(?:(`{3,})([^`]*)|(~{3,})(?!~)(.*))$/s;
const HEADING = /^(#{1,6})(?:[ \t]|$)/;
const ITEM = /^(?:([-+*])|(\d{1,9})([.)]))(?:[ \t]{1,4}|$)/;
const UNDERLINE = /^(?:={3,}|-{3,})$/;
const ONLY_MARKS = /^[\s#>*+_=`~|:-]*$/;

const isBlank = (line) => !line.trim();
const isRule = (text) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(text.replace(/\s/g, ""));

/** Passes up to `most` columns of indentation. Returns the columns passed, and the rest of the line. */
function indentation(line, most = Infinity) {
  let [columns, at] = [0, 0];
  for (; columns < most && (line[at] === " " || line[at] === "\t"); at++) {
    columns += line[at] === " " ? 1 : 4 - (columns % 4);
  }
  return [columns, line.slice(at)];
}

const indentOf = (line) => indentation(line)[0];

function dedented(line, columns) {
  const [passed, rest] = indentation(line, columns);
  return " ".repeat(Math.max(passed - columns, 0)) + rest; // a tab may reach further
}

function beginsBlock(line) {
  const text = line.trim();
  return text[0] === ">" || isRule(text) || [FENCE, HEADING, ITEM].some((pattern) => pattern.test(text));
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (!cells[0]) cells.shift();
  if (!cells.at(-1)) cells.pop();
  if (cells.length > MAX_COLUMNS) cells.push(cells.splice(MAX_COLUMNS - 1).join("|"));
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignment(dashes = "") {
  return dashes.endsWith(":") ? { class: dashes.startsWith(":") ? "center" : "right" } : {};
}

function codeBlock(lines, language) {
  const copy = node("button", [], { class: "icon copy", "aria-label": "Copy code", title: "Copy code" });
  const head = node("div", [node("span", [language]), copy], { class: "code-head" });
  return node("div", [head, node("pre", [node("code", [lines.join("\n")])], { tabindex: 0 })], { class: "code" });
}

class Blocks {
  at = 0;

  constructor(lines, depth, isGrowing) {
    Object.assign(this, { lines, depth, isGrowing });
  }

  get line() {
    return this.lines[this.at];
  }

  /** Whether what was just read is the part that still grows. */
  get isAtTip() {
    return this.isGrowing && this.at >= this.lines.length;
  }

  takeWhile(belongs) {
    const start = this.at;
    while (this.at < this.lines.length && belongs(this.line)) this.at++;
    return this.lines.slice(start, this.at);
  }

  /** Whether the line carries on the paragraph above it, though it lacks its container's indentation or mark. */
  isLazy(line) {
    return !isBlank(line) && !isBlank(this.lines[this.at - 1]) && !beginsBlock(line);
  }

  inner(lines) {
    return new Blocks(lines, this.depth + 1, this.isAtTip).read();
  }

  read() {
    const blocks = [];
    for (this.takeWhile(isBlank); this.at < this.lines.length; this.takeWhile(isBlank)) {
      const text = this.line.trim();
      const container = () => (this.depth < MAX_DEPTH ? (this.quote(text) ?? this.list(text)) : null);
      const leaf = () => this.indentedCode() ?? this.heading(text) ?? this.table() ?? this.paragraph();
      blocks.push(this.fencedCode(text) ?? this.rule(text) ?? container() ?? leaf());
    }
    return blocks;
  }

  fencedCode(text) {
    const found = FENCE.exec(text);
    if (!found) return null;
    const [fence, info, indent] = [found[1] ?? found[3], found[2] ?? found[4], indentOf(this.line)];
    const isFence = (marks) => marks.startsWith(fence) && !marks.replaceAll(fence[0], "");
    const ends = (line) => indentOf(line) < indent + 4 && isFence(line.trim());
    this.at++;
    const lines = this.takeWhile((line) => !ends(line)).map((line) => dedented(line, indent));
    this.at++;
    return codeBlock(lines, info.trim().split(/\s/, 1)[0]);
  }

  /** Not in lists, where models indent loosely. */
  indentedCode() {
    if (this.depth || indentOf(this.line) < 4) return null;
    const lines = this.takeWhile((line) => isBlank(line) || indentOf(line) >= 4).map((line) => dedented(line, 4));
    while (isBlank(lines.at(-1))) lines.pop();
    return codeBlock(lines, "");
  }

  rule(text) {
    if (!isRule(text)) return null;
    this.at++;
    return node("hr");
  }

  heading(text) {
    const found = HEADING.exec(text);
    if (!found) return null;
    this.at++;
    return node(`h${found[1].length}`, spans(text.slice(found[1].length).replace(/ #+$/, "").trim(), this.isAtTip));
  }

  quote(text) {
    if (text[0] !== ">") return null;
    const lines = this.takeWhile((line) => line.trimStart()[0] === ">" || this.isLazy(line));
    return node("blockquote", this.inner(lines.map((line) => line.replace(/^\s*> ?/, ""))));
  }

  list(text) {
    const first = ITEM.exec(text);
    if (!first) return null;
    const items = [];
    for (let found = first; found && found[1] === first[1] && found[3] === first[3]; ) {
      items.push(this.item(found[0].length));
      const next = this.line?.trim() ?? "";
      found = !isRule(next) && ITEM.exec(next);
    }
    return first[1] ? node("ul", items) : node("ol", items, Number(first[2]) === 1 ? {} : { start: Number(first[2]) });
  }

  /** Two columns nest a line under any marker, as models expect. */
  item(markerWidth) {
    const [indent, first] = [indentOf(this.line), this.line.trimStart().slice(markerWidth)];
    this.at++;
    const rest = this.takeWhile((line) => isBlank(line) || indentOf(line) >= indent + 2 || this.isLazy(line));
    const margin = rest.reduce(
      (least, line) => (isBlank(line) || indentOf(line) < indent + 2 ? least : Math.min(least, indentOf(line))),
      indent + Math.max(markerWidth, 2),
    );
    return node("li", this.inner([first, ...rest.map((line) => dedented(line, margin))]));
  }

  /** The dashes under each column's heading, or null if no table begins here. */
  tableDashes() {
    const next = this.lines[this.at + 1];
    if (next === undefined) return this.isGrowing && this.line.trimStart()[0] === "|" ? [] : null;
    if (!this.line.includes("|") || !next.includes("|")) return null;
    const dashes = cellsOf(next);
    const isTable = dashes.length === cellsOf(this.line).length && dashes.every((cell) => /^:?-+:?$/.test(cell));
    return isTable && dashes.length ? dashes : null;
  }

  table() {
    const dashes = this.tableDashes();
    if (!dashes) return null;
    const row = (line, tag, isGrowing) => {
      const cell = (text, at, all) => node(tag, spans(text, isGrowing && at === all.length - 1), alignment(dashes[at]));
      return node("tr", cellsOf(line).map(cell));
    };
    const head = row(this.line, "th", !dashes.length);
    this.at += 2;
    const lines = this.takeWhile((line) => line.includes("|") && !beginsBlock(line));
    const rows = lines.map((line, at) => row(line, "td", this.isAtTip && at === lines.length - 1));
    return node("div", [node("table", [node("thead", [head]), node("tbody", rows)])], { class: "table" });
  }

  interruptsParagraph(line) {
    const item = ITEM.exec(line.trim());
    if (item) return Boolean(item[1]) || Number(item[2]) === 1; // a line of prose can begin with "1984. "
    return isBlank(line) || beginsBlock(line) || UNDERLINE.test(line.trim()) || this.tableDashes();
  }

  paragraph() {
    const lines = [this.lines[this.at++], ...this.takeWhile((line) => !this.interruptsParagraph(line))];
    const underline = UNDERLINE.exec(this.line?.trim() ?? "")?.[0];
    if (underline) this.at++;
    const tag = underline ? (underline[0] === "=" ? "h1" : "h2") : "p";
    return node(tag, spans(lines.map((line) => line.trim()).join("\n"), this.isAtTip));
  }
}

/** The trees for a text. While it `isGrowing`, its unfinished end is shown as what it is likely to become. */
export function markdown(text, isGrowing = false) {
  const lines = text.split(/\r\n?|\n/);
  if (isGrowing ? ONLY_MARKS.test(lines.at(-1)) : !lines.at(-1)) lines.pop();
  return new Blocks(lines, 0, isGrowing).read();
}
