// A modal form. The browser keeps the focus inside it, closes it on Escape, and gives the focus back.

import { button, h } from "./dom.js";

/** `submit` may throw, which keeps the dialog open and shows why. Only one dialog is open at a time. */
export function openDialog({ title, body, confirm, danger = false, submit, extra }) {
  if (document.querySelector("dialog[open]")) return;
  const problem = h("p", { class: "loss", role: "alert" });
  const attempt = async (action) => {
    try {
      await action();
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    }
  };
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(submit);
  };
  const actions = h(
    "div",
    { class: "actions" },
    extra && button(extra.label, () => attempt(extra.action)),
    button("Cancel", () => dialog.close()),
    h("button", { class: danger ? "danger" : "primary" }, confirm),
  );
  const form = h("form", { onsubmit }, h("h2", {}, title), body, problem, actions);
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
