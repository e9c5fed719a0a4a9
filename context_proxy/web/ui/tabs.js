// A row of tabs. The arrow keys move among them, and Tab leaves the row.

import { button, h } from "./dom.js";

/** `labels` has each tab's words by its name. */
export function tabs(label, labels, choose) {
  const names = Object.keys(labels);
  const buttons = names.map((name) => button(labels[name], () => choose(name), { role: "tab" }));

  function onkeydown(event) {
    const step = { ArrowLeft: names.length - 1, ArrowRight: 1 }[event.key];
    if (!step) return;
    const next = buttons[(buttons.indexOf(event.target) + step) % names.length];
    next.focus();
    next.click();
  }

  function mark(chosen) {
    buttons.forEach((tab, place) => {
      tab.setAttribute("aria-selected", String(names[place] === chosen));
      tab.tabIndex = names[place] === chosen ? 0 : -1;
    });
  }

  return { element: h("div", { class: "tabs", role: "tablist", "aria-label": label, onkeydown }, buttons), mark };
}
