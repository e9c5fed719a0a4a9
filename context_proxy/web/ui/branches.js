// A conversation's branches: choosing one, and reading its stored messages.

import { h } from "./dom.js";
import { count } from "./format.js";
import { notice } from "./loading.js";
import { storedMessage, systemPrompt } from "./message.js";
import { messageList, noMatch } from "./messages.js";

const TITLE_CHARACTERS = 48;

function label({ name, title, difference, messages, requests }) {
  const text = difference || title;
  const words = text.length > TITLE_CHARACTERS ? `${text.slice(0, TITLE_CHARACTERS)}…` : text;
  return [name, words && `“${words}”`, `${count(messages, "message")}, ${count(requests.length, "request")}`].filter(Boolean).join(" · ");
}

export function branchChoice(branches, choose) {
  const options = branches.map((branch) => h("option", {}, label(branch)));
  const select = h("select", { onchange: () => choose(branches[select.selectedIndex]) }, options);
  return {
    element: branches.length > 1 && h("label", { class: "branch" }, h("span", { class: "muted" }, "Branch"), select),
    mark: (branch) => (select.selectedIndex = branches.indexOf(branch)),
  };
}

export function storedView(api, branch, { q = "" }) {
  const source = {
    fetch: (selection, signal) => api.messages(branch.id || "newest", selection, signal),
    size: (page) => page.messages,
    system: systemPrompt,
    message: storedMessage,
    nothing: () => (filter.q ? noMatch("They may be on another branch.") : notice("This branch has no messages")),
  };
  const filter = { q };
  const list = messageList({ title: "Stored messages", filter, source });
  list.refresh();
  return h("div", { class: "card" }, list.element);
}
