// One message's frame, and a message as the client sent it.

import { h } from "./dom.js";
import { capital, count, number } from "./format.js";
import { VIEWS, content, highlighted, isSentInPart } from "./text.js";

const PINNED_AS = {
  task: "task",
  aside: "in the run",
  exchange: "last exchange",
  rules: "rules",
  state: "to-do or skill",
  effect: "lasting effect",
};

export const badge = (kind, label = capital(kind)) => h("span", { class: `badge ${kind}` }, label);
export const pinBadge = (pinned) => pinned && badge("pinned", `Pinned: ${PINNED_AS[pinned]}`);

export const speaker = ({ role, name }, search) => [capital(role), name && [" (", h("bdi", {}, highlighted(name, search)), ")"]];

/** `indexes` are those of the history's messages that it shows. */
export function frame({ kind, title, indexes = [], badges, note }, ...body) {
  const header = h(
    "header",
    {},
    indexes.map((index) => h("span", { class: "muted index" }, number(index + 1))),
    h("strong", {}, title),
    badges,
    note && h("span", { class: "muted note" }, note),
  );
  return h("article", { class: `message ${kind}` }, header, body);
}

export const systemPrompt = (blocks, options, isSent) =>
  frame({ kind: isSent ? "kept" : "said", title: "System prompt", badges: isSent && badge("kept") }, content(blocks, options));

export function storedMessage(message, options) {
  const { index, tokens, blocks, thinking } = message;
  const heading = { kind: "said", title: speaker(message, options.search), indexes: [index], note: count(tokens, "token") };
  return frame(heading, content(blocks, { ...options, thinking }));
}

/** With its status and the reason for it, and with a mark on the text that reached the model. */
export function sentMessage(message, options) {
  const { index, status, tokens, blocks, thinking, reason, pinned, forwarded_blocks: forwarded } = message;
  const label = status === "recalled" && isSentInPart(blocks) ? "Recalled in part" : capital(status);
  const badges = [badge(status, label), pinBadge(pinned)];
  return frame(
    { kind: status, title: speaker(message, options?.search), indexes: [index], badges, note: count(tokens, "token") },
    content(blocks, { ...options, view: VIEWS.marked, thinking }),
    h("p", { class: "reason" }, reason),
    forwarded && h("details", {}, h("summary", {}, "As the model got it"), content(forwarded, options)),
  );
}
