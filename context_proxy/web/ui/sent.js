// What the client sent: every message of a request, to be filtered by what became of it.

import { button, fill, h } from "./dom.js";
import { capital, number } from "./format.js";
import { notice } from "./loading.js";
import { sentMessage, systemPrompt } from "./message.js";
import { messageList, noMatch } from "./messages.js";

const RARE = ["excerpted", "omitted"]; // these have a chip only where a message has them
const STATUSES = ["kept", "summarised", "shortened", "recalled", ...RARE];

function nothing({ q, fate }) {
  if (!q) return notice(fate ? `No message of this request was ${fate}` : "This request has no messages");
  const advice = fate
    ? `Only the ${fate} messages were searched. Choose All to search the rest.`
    : "They may be in a later request, or on another branch.";
  return noMatch(advice);
}

/** `onShow` is called when a link leads here. */
export function sentPane(api, { q = "", fate = "" }, onShow) {
  const filter = { q, fate: STATUSES.includes(fate) ? fate : "" };
  let request;

  const chips = ["", ...STATUSES].map((name) => {
    const tally = h("span", { class: "tally" });
    const attributes = { class: `chip ${name}`, hidden: RARE.includes(name) };
    const element = button([capital(name || "all"), " ", tally], () => list.narrow({ fate: name }), attributes);
    return { name, tally, element };
  });

  async function fetch(selection, signal) {
    for (const { name, element } of chips) element.setAttribute("aria-pressed", String(name === filter.fate));
    const page = await api.explain(request, { ...selection, status: filter.fate }, signal);
    for (const { name, tally, element } of chips) {
      fill(tally, number(name ? page.statuses[name] : page.request.messages));
      element.hidden = RARE.includes(name) && !page.statuses[name] && name !== filter.fate;
    }
    return page;
  }

  const source = {
    fetch,
    size: (page) => page.request.messages,
    system: (blocks, options) => (!filter.fate || (filter.q && filter.fate === "kept")) && systemPrompt(blocks, options, true),
    message: sentMessage,
    nothing: () => nothing(filter),
  };
  const key = h(
    "p",
    { class: "marks-key" },
    h("span", { class: "unsent" }, "Text like this"),
    " did not reach the model. Beside it, ",
    h("span", { class: "sent part" }, "text like this"),
    " did.",
  );
  const tools = [h("div", { class: "chips", role: "group", "aria-label": "Fate" }, chips.map((chip) => chip.element)), key];
  const list = messageList({ title: "The client sent", filter, source, tools, onShow });
  return {
    element: list.element,
    showMessage: list.showMessage,
    /** The page and the filter stay, so that one message can be followed from request to request. */
    show(wanted) {
      request = wanted;
      list.refresh();
    },
  };
}
