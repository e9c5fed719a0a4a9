// One message's frame, and a message as the client sent it.

import { h } from "./dom.js";
import { capital, count, number } from "./format.js";
import { VIEWS, content } from "./text.js";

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

export function storedMessage({ index, role, tokens, blocks }, options) {
  const heading = { kind: "said", title: capital(role), indexes: [index], note: count(tokens, "token") };
  return frame(heading, content(blocks, options));
}

/** With its status and the reason for it, and with a mark on the text that reached the model. */
export function sentMessage(message, options) {
  const { index, status, role, tokens, blocks, reason, pinned, forwarded_blocks: forwarded } = message;
  const lacksSome = blocks.some(({ fields }) => fields.some(({ stretches }) => stretches.some(({ via }) => !via)));
  const label = status === "recalled" && lacksSome ? "Recalled in part" : capital(status);
  const badges = [badge(status, label), pinBadge(pinned)];
  return frame(
    { kind: status, title: capital(role), indexes: [index], badges, note: count(tokens, "token") },
    content(blocks, { ...options, view: VIEWS.marked }),
    h("p", { class: "reason" }, reason),
    forwarded && h("details", {}, h("summary", {}, "As the model got it"), content(forwarded, options)),
  );
}
