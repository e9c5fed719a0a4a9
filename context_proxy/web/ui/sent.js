// What the client sent: every message of a request, to be searched and filtered by its fate.

import { button, fill, h, searchBox } from "./dom.js";
import { capital, count, number } from "./format.js";
import { loader, notice } from "./loading.js";
import { sentMessage, systemPrompt } from "./message.js";
import { lastPage, pager } from "./pager.js";
import { remember } from "./route.js";

const PAGE = 20;
const FATES = ["kept", "summarised", "shortened", "recalled"];

/** "#12" asks for the twelfth message, and anything else for text. */
function searchOf(q) {
  const wanted = Number(q.replaceAll(",", "").match(/^#(\d{1,9})$/)?.[1]);
  return wanted ? { from: wanted - 1, to: wanted } : { q };
}

function nothing({ q, fate }) {
  if (!q) return notice(`No message of this request was ${fate}`);
  const advice = fate
    ? `Only the ${fate} messages were searched. Choose All to search the rest.`
    : "It may have been sent in a later request, or edited or removed by the client before this one.";
  return notice("No message matches", h("p", {}, advice));
}

export function sentPane(api, { q = "", fate = "" }) {
  const filter = { q, fate: FATES.includes(fate) ? fate : "" };
  let request;
  let start = 0;

  const size = h("span", { class: "muted" });
  const list = h("div");
  const load = loader(list);
  const pages = pager("Pages of sent messages", PAGE, showPage);
  const chips = ["", ...FATES].map((name) => {
    const tally = h("span", { class: "tally" });
    const element = button([capital(name || "all"), " ", tally], () => narrow({ fate: name }), { class: `chip ${name}` });
    return { name, tally, element };
  });

  function narrow(changes) {
    remember(Object.assign(filter, changes));
    showPage(0);
  }

  async function fetchPage(wanted, signal) {
    const selection = { ...searchOf(filter.q), fate: filter.fate, start: wanted, limit: PAGE };
    const page = await api.explain(request, selection, signal);
    return page.data.length || !wanted ? page : fetchPage(lastPage(page.total, PAGE), signal);
  }

  function render(page) {
    start = page.start;
    pages.update(page);
    const all = page.request.messages;
    fill(size, filter.q || filter.fate ? `${number(page.total)} of ${count(all, "message")}` : count(all, "message"));
    for (const { name, tally } of chips) fill(tally, number(name ? page.fates[name] : all));
    if (!page.total) return nothing(filter);
    const opening = !start && !filter.q && !filter.fate && page.system.map(systemPrompt);
    return [opening, page.data.map((message) => sentMessage(message, searchOf(filter.q).q))];
  }

  function showPage(wanted) {
    for (const { name, element } of chips) element.setAttribute("aria-pressed", String(name === filter.fate));
    load((signal) => fetchPage(wanted, signal), render);
  }

  const search = searchBox("Find a message by its text or #number", q, (text) => narrow({ q: text }));
  const fates = h("div", { class: "chips", role: "group", "aria-label": "Fate" }, chips.map((chip) => chip.element));
  const title = h("h3", { tabindex: -1 }, "The client sent");
  const header = h("header", {}, title, size, pages.element);
  const tools = h("div", { class: "filters" }, search, fates);
  return {
    element: h("section", { class: "pane", "aria-label": "The client sent" }, header, tools, list),
    /** The focus comes along, which on a narrow screen also scrolls back to this pane. */
    showMessage(index) {
      search.value = `#${index + 1}`;
      narrow({ q: search.value, fate: "" });
      title.focus();
    },
    /** The page and the filter stay, so that one message can be followed from request to request. */
    show(wanted) {
      request = wanted;
      showPage(start);
    },
  };
}
