// A message's text, calls and results. Text that did not reach the model looks different from text that did.

import { button, fill, h } from "./dom.js";
import { number } from "./format.js";

const PREVIEW_CHARACTERS = 420;
const UNSENT_CHARACTERS = 160; // in a preview, beside text that was sent
const LINE_CHARACTERS = 60; // what a line break counts for in a preview
const PREVIEW_FIELDS = 8;
const LEAD = 80; // characters shown before a match
const MOST_MARKS = 200;
const OUTCOMES = { found: "Found", miss: "Nothing found", error: "Error" };
const SENT_AS = {
  recalled: "Sent as a recalled passage",
  lookup: "Sent in the result of a look-up",
  summary: "Sent in the summary message",
};
// What the proxy put into a message of the prompt: its colour, and its label.
const ADDED = {
  summary: ["summarised", "The summary"],
  recalled: ["recalled", "Recalled, and put in front of this message"],
  insert: ["said", "Added by the proxy"],
  json_note: ["said", "Added, since the provider wants the word JSON"],
};

const LOOKALIKES = ["'‘’ʼ`´", '"“”„«»', "-‐‑–—"]; // as in inspector/pages.py

function spelling(character) {
  const marks = LOOKALIKES.find((one) => one.includes(character));
  return marks ? `[${marks}]` : character.replace(/[\\^$.*+?()[\]{}|/]/, "\\$&");
}

/** The words in a row where the text has them so, and otherwise each by itself. */
function pattern(search, text) {
  const words = search.trim().split(/\s+/).map((word) => [...word].map(spelling).join("") || "(?!)");
  const phrase = new RegExp(`(${words.join("\\s+")})`, "iu");
  return phrase.test(text) ? phrase : new RegExp(`(${words.sort((a, b) => b.length - a.length).join("|")})`, "iu");
}

export function highlighted(text, search) {
  if (!search) return text;
  const pieces = text.split(pattern(search, text));
  const marked = pieces.slice(0, 2 * MOST_MARKS).map((piece, place) => (place % 2 ? h("mark", {}, piece) : piece));
  return [marked, pieces.slice(2 * MOST_MARKS).join("")];
}

/** The opening of a long text, or the part around the first match. */
function preview(text, search, size) {
  const lines = Math.ceil(size / LINE_CHARACTERS);
  const from = (start) => text.slice(start, start + size).split("\n", lines).join("\n");
  const match = search ? text.search(pattern(search, text)) : -1;
  let start = 0;
  if (match >= 0 && match + search.length > from(0).length) {
    start = Math.max(match - LEAD, text.lastIndexOf("\n", match) + 1);
  }
  const piece = from(start);
  if (text.length - piece.length < LEAD) return text; // too little to be worth a click
  return `${start ? "…" : ""}${piece}${start + piece.length < text.length ? "…" : ""}`;
}

/** `render` gets a function that cuts a text to a size. If that cuts anything, a button shows the rest. */
function expandable(render, search, hidesMore = false) {
  let isCut = hidesMore;
  function cut(text, size = PREVIEW_CHARACTERS) {
    const short = preview(text, search, size);
    isCut ||= short !== text;
    return highlighted(short, search);
  }
  const body = h("div", {}, render(cut, false));
  if (!isCut) return body;
  const toggle = button("Show more", flip, { class: "link", "aria-expanded": "false" });
  function flip() {
    const open = toggle.getAttribute("aria-expanded") === "false";
    toggle.setAttribute("aria-expanded", String(open));
    toggle.textContent = open ? "Show less" : "Show more";
    fill(body, render(open ? (text) => highlighted(text, search) : cut, open));
  }
  return [body, toggle];
}

const textBox = (...children) => h("div", { class: "text", dir: "auto" }, children);
const noText = () => h("p", { class: "muted" }, "No text.");
const skipped = (amount) => h("span", { class: "skipped" }, `${number(amount)} more characters are not shown here`);

export const passage = (text) => (text ? expandable((cut) => textBox(cut(text)), "") : noText());

/** The ways to show the stretches of one field. */
export const VIEWS = {
  plain: (stretches, cut) => textBox(stretches.map((one) => (one.skipped ? skipped(one.skipped) : cut(one.text)))),

  /** In what the client sent. `isPartial` says that the message has both sorts of text. */
  marked(stretches, cut, { isPartial, isOpen }) {
    const stretch = ({ text, via, skipped: amount }) => {
      if (amount) return isOpen && skipped(amount);
      if (!text.trim()) return isOpen && text;
      // A preview has only the opening of each, so they must not seem to run on.
      const tag = isOpen || stretches.length === 1 ? "span" : "div";
      if (!via) return h(tag, { class: "unsent", title: "Not sent" }, cut(text, isPartial ? UNSENT_CHARACTERS : undefined));
      return h(tag, { class: isPartial ? "sent part" : "sent", title: SENT_AS[via] }, cut(text));
    };
    return textBox(stretches.map(stretch));
  },

  /** In the prompt, where the proxy's own words are set apart from those of the message that holds them. */
  composed: (stretches, cut, { isOpen }) =>
    stretches.map(({ text, via, skipped: amount }) => {
      if (amount) return isOpen && skipped(amount);
      if (!ADDED[via]) return text.trim() && textBox(cut(text));
      const [kind, label] = ADDED[via];
      return h("div", { class: `quote ${kind}` }, h("p", { class: "label" }, label), textBox(cut(text.trimEnd(), 840)));
    }),
};

export const messageLink = (index, showMessage) =>
  button(`#${number(index + 1)}`, () => showMessage(index), {
    class: "link",
    "aria-label": `Show message ${number(index + 1)}`,
  });

export const quotes = (indexes, showMessage) =>
  indexes?.length > 0 && h("p", { class: "reason quoted" }, "Quotes", indexes.map((index) => messageLink(index, showMessage)));

export const outcomeBadge = (outcome) => h("span", { class: `badge ${outcome}` }, OUTCOMES[outcome]);

function heading(block, showMessage) {
  const id = h("code", { class: "muted call-id" }, block.call_id);
  if (block.type === "call") return h("p", { class: "tool-heading" }, "Calls ", h("strong", {}, block.name), id);
  const { call, outcome, failed, empty } = block;
  return h(
    "p",
    { class: "tool-heading" },
    call ? ["Result of ", h("strong", {}, call.brief)] : "Result, whose call is missing",
    call && !outcome && messageLink(call.message, showMessage),
    outcome && outcomeBadge(outcome),
    failed && h("span", { class: "badge error" }, "Failed"),
    empty && h("span", { class: "badge miss" }, "Empty"),
    id,
  );
}

/** White space between two quoted sentences is no loss. */
export function isSentInPart(blocks) {
  const all = blocks.flatMap((block) => block.fields).flatMap((field) => field.stretches);
  return all.some(({ via }) => via) && all.some(({ via, text, skipped: amount }) => !via && (amount || text.trim()));
}

/** `view` is one of VIEWS. `showMessage` follows a link to a message. `thinking` says that the message has some. */
export function content(blocks, { view = VIEWS.plain, search = "", showMessage, thinking } = {}) {
  if (!blocks.length) return thinking ? h("p", { class: "muted" }, "Thinking, which is not shown.") : noText();
  const isPartial = isSentInPart(blocks);
  const matches = ({ stretches }) => search && stretches.some(({ text }) => pattern(search, text).test(text));

  return blocks.map((block) => {
    const shown = (isOpen) => block.fields.filter((field, place) => isOpen || place < PREVIEW_FIELDS || matches(field));
    const fields = (cut, isOpen) =>
      shown(isOpen).map(({ name, stretches }) => {
        const value = view(stretches, cut, { isPartial, isOpen });
        return name ? h("div", { class: "argument" }, h("span", { class: "muted" }, highlighted(name, search)), value) : value;
      });
    const body = expandable(fields, search, block.fields.length > PREVIEW_FIELDS);
    if (block.type === "text") return body;
    return h("div", { class: `tool ${block.type}` }, heading(block, showMessage), body, quotes(block.quotes, showMessage));
  });
}
