// A list of messages that can be searched and paged: those of a request, or the stored ones of a branch.

import { fill, h, searchBox } from "./dom.js";
import { count, number } from "./format.js";
import { loader, notice } from "./loading.js";
import { lastPage, pager } from "./pager.js";
import { remember } from "./route.js";

const PAGE = 20;

/** "#12" finds the twelfth message, and then any that hold those characters. */
function searchOf(q) {
  const wanted = Number(q.replaceAll(",", "").match(/^#(\d{1,9})$/)?.[1]);
  return { q, or_index: wanted ? wanted - 1 : null };
}

/** `advice` says where else to look. */
export const noMatch = (advice) =>
  notice("No message has all of these words", h("p", {}, `Try fewer. ${advice} Thinking and tool definitions are not searched.`));

/**
 * `filter` is what the address holds of the list: `q`, and whatever `tools` narrow it by.
 * `source` has `fetch(selection, signal)`, `size(page)`, `system(blocks, options)`, `message(row, options)` and `nothing()`.
 */
export function messageList({ title, filter, source, tools, onShow = () => {} }) {
  let start = 0;
  const size = h("span", { class: "muted" });
  const list = h("div");
  const load = loader(list);
  const pages = pager("Pages of messages", PAGE, showPage);

  function narrow(changes) {
    remember(Object.assign(filter, changes));
    showPage(0);
  }

  async function fetchPage(wanted, signal) {
    const page = await source.fetch({ ...searchOf(filter.q), start: wanted, limit: PAGE }, signal);
    return page.data.length || !wanted ? page : fetchPage(lastPage(page.total, PAGE), signal);
  }

  function render(page) {
    start = page.start;
    pages.update(page);
    const all = count(source.size(page), "message");
    fill(size, Object.values(filter).some(Boolean) ? `${number(page.total)} of ${all}` : all);
    const options = { search: filter.q, showMessage };
    const system = start ? [] : page.system_blocks.map((blocks) => source.system(blocks, options)).filter(Boolean);
    if (!page.total && !system.length) return source.nothing();
    return [system, page.data.map((message) => source.message(message, options))];
  }

  function showPage(wanted) {
    load((signal) => fetchPage(wanted, signal), render);
  }

  /** The focus comes along, which also scrolls back to this list. */
  function showMessage(index) {
    onShow();
    search.value = `#${index + 1}`;
    narrow({ ...Object.fromEntries(Object.keys(filter).map((name) => [name, ""])), q: search.value });
    heading.focus();
  }

  const search = searchBox("Find a message by its text or #number", filter.q, (text) => narrow({ q: text }));
  const heading = h("h3", { tabindex: -1 }, title);
  const header = h("header", {}, heading, size, pages.element);
  const element = h("section", { class: "pane", "aria-label": title }, header, h("div", { class: "filters" }, search, tools), list);
  return { element, narrow, showMessage, refresh: () => showPage(start) };
}
