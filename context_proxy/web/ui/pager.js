// Moves through a numbered list. Its buttons outlive the pages, so the keyboard's focus stays on them.

import { button, enable, h } from "./dom.js";
import { number, range } from "./format.js";

export const lastPage = (total, size) => Math.max(0, Math.ceil(total / size) - 1) * size;

export function pager(label, size, go) {
  let start = 0;
  let total = 0;
  const place = h("span", { class: "muted", role: "status" });
  const step = (sign, name, target) => button(sign, () => go(target()), { "aria-label": name, title: name });
  const back = [step("«", "First page", () => 0), step("‹", "Previous page", () => Math.max(0, start - size))];
  const on = [step("›", "Next page", () => start + size), step("»", "Last page", () => lastPage(total, size))];
  const element = h("nav", { class: "pager", "aria-label": label, hidden: true }, place, back, on);

  function update(page) {
    ({ start, total } = page);
    place.textContent = `${range(start + 1, start + page.data.length)} of ${number(total)}`;
    back.forEach((control) => enable(control, start > 0));
    on.forEach((control) => enable(control, start + size < total));
    element.hidden = total <= size;
  }

  return { element, update };
}
