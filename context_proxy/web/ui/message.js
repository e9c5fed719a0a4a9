// One message, or one block of a prompt.

import { button, fill, h } from "./dom.js";
import { capital, count, number } from "./format.js";

const PREVIEW_CHARACTERS = 420;
const LINE_CHARACTERS = 60; // what a line break counts for in a preview
const LEAD = 80; // characters shown before a match
const MOST_MARKS = 200;
const PINNED_AS = {
  task: "task",
  aside: "in the run",
  exchange: "last exchange",
  rules: "rules",
  state: "to-do or skill",
  effect: "lasting effect",
};

const pattern = (search) => new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "iu");

function highlighted(text, search) {
  if (!search) return text;
  const pieces = text.split(pattern(search));
  const marked = pieces.slice(0, 2 * MOST_MARKS).map((piece, place) => (place % 2 ? h("mark", {}, piece) : piece));
  return [marked, pieces.slice(2 * MOST_MARKS).join("")];
}

const whole = (text, search) => h("div", { class: "text", dir: "auto" }, highlighted(text, search));

/** The opening of a long text, or the part around the first match. */
function preview(text, search, size) {
  const lines = Math.ceil(size / LINE_CHARACTERS);
  const from = (start) => text.slice(start, start + size).split("\n", lines).join("\n");
  const match = search ? text.search(pattern(search)) : -1;
  let start = 0;
  if (match >= 0 && match + search.length > from(0).length) {
    start = Math.max(match - LEAD, text.lastIndexOf("\n", match) + 1);
  }
  const piece = from(start);
  if (text.length - piece.length < LEAD) return text; // too little to be worth a click
  return `${start ? "…" : ""}${piece}${start + piece.length < text.length ? "…" : ""}`;
}

export function passage(text, { search = "", size = PREVIEW_CHARACTERS } = {}) {
  if (!text) return h("p", { class: "muted" }, "No text.");
  const short = preview(text, search, size);
  const body = whole(short, search);
  if (short === text) return body;
  const toggle = button("Show more", flip, { class: "link", "aria-expanded": "false" });
  function flip() {
    const open = toggle.getAttribute("aria-expanded") === "false";
    toggle.setAttribute("aria-expanded", String(open));
    toggle.textContent = open ? "Show less" : "Show more";
    fill(body, highlighted(open ? text : short, search));
  }
  return [body, toggle];
}

export function block({ kind, title, index, badge, pinned, note }, ...body) {
  const header = h(
    "header",
    {},
    index !== undefined && h("span", { class: "muted index" }, number(index + 1)),
    h("strong", {}, title),
    badge && h("span", { class: `badge ${kind}` }, capital(kind)),
    pinned && h("span", { class: "badge pinned" }, `Pinned: ${PINNED_AS[pinned]}`),
    note && h("span", { class: "muted note" }, note),
  );
  return h("article", { class: `message ${kind}` }, header, body);
}

export const systemPrompt = (text) => block({ kind: "kept", title: "System prompt", badge: true }, passage(text));

/** A message as it was sent, with its fate and the reason for it. */
export function sentMessage(message, search = "") {
  const { index, fate, role, tokens, text, reason, pinned, forwarded_text: forwarded } = message;
  const differs = forwarded !== null && forwarded !== text;
  return block(
    { kind: fate, title: capital(role), index, badge: true, pinned, note: count(tokens, "token") },
    passage(text, { search }),
    h("p", { class: "reason" }, reason),
    differs && h("details", {}, h("summary", {}, "As the model got it"), whole(forwarded, search)),
  );
}
