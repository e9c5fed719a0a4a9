// Fills a part of the page from the proxy, or says why it could not.

import { button, fill, h } from "./dom.js";
import { askForKey, storedKey } from "./key.js";

const TITLES = { 0: "The proxy did not answer", 403: "The proxy refused this page", 404: "Not found" };

export const notice = (title, ...body) =>
  h("div", { class: "notice", role: "status" }, h("p", { class: "title" }, title), body);

function failure(error, retry) {
  if (error.status === 401) {
    askForKey(Boolean(storedKey()));
    const advice = h("p", {}, "Enter one of the keys from its auth settings.");
    return notice("This proxy needs a key", advice, button("Enter a key", () => askForKey(), { class: "primary" }));
  }
  const title = TITLES[error.status] ?? "This could not be loaded";
  return notice(title, h("p", {}, error.message), button("Try again", retry));
}

/**
 * Returns `load(request, render)`, which puts what `render` makes of the answer into the element.
 * A later load cancels an earlier one, so a slow answer never replaces a newer one.
 */
export function loader(element) {
  let latest;
  return async function load(request, render) {
    latest?.abort();
    const { signal } = (latest = new AbortController());
    element.setAttribute("aria-busy", "true");
    try {
      const answer = await request(signal);
      if (!signal.aborted && element.isConnected) fill(element, render(answer));
    } catch (error) {
      if (!signal.aborted && element.isConnected) fill(element, failure(error, () => load(request, render)));
    }
    if (!signal.aborted) element.removeAttribute("aria-busy");
  };
}
