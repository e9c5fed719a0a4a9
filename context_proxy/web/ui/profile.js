// A user's profile: the statements that each of their prompts gets, and those that have been withdrawn.

import { button, fill, h } from "./dom.js";
import { link } from "./route.js";
import { table } from "./table.js";

/** `whose` has the user and the tenant. Nothing is fetched until it is opened. */
export function profileView(api, whose) {
  const problem = h("p", { class: "loss", role: "alert" });
  const lists = h("div");
  const space = h("input", { type: "text", "aria-label": "Space", placeholder: "Space (optional)", maxlength: 256, onchange: () => change() });
  const text = h("input", { type: "text", "aria-label": "New statement", placeholder: "New statement", maxlength: 600, required: true });

  function list(rows, label, action) {
    return table(
      [
        ["Statement", "statement", (row) => h("span", { dir: "auto" }, row.text)],
        ["Said on", "", (row) => row.date],
        ["In", "", (row) => h("a", { class: "quiet", href: link(row.conversation, whose) }, row.conversation)],
        ["Action", "", (row) => button(label, () => change(() => action(row.id, space.value.trim())))],
      ],
      rows,
    );
  }

  async function change(action) {
    try {
      await action?.();
      const [standing, withdrawn] = await Promise.all([false, true].map((gone) => api.profile(space.value.trim(), gone)));
      fill(problem);
      fill(
        lists,
        standing.length ? list(standing, "Withdraw", api.withdraw) : h("p", { class: "muted" }, "No statements in this space."),
        withdrawn.length > 0 && [h("h3", {}, "Withdrawn"), list(withdrawn, "Restore", api.restore)],
      );
    } catch (error) {
      fill(problem, error.message);
    }
  }

  function add(event) {
    event.preventDefault();
    change(async () => {
      await api.state(text.value, space.value.trim());
      text.value = "";
    });
  }

  const form = h("form", { class: "actions", onsubmit: add }, text, h("button", {}, "Add"));
  const meaning = h("p", { class: "muted" }, "What this user has laid down. On routes with recall.scope: user, each new conversation gets it.");
  const ontoggle = (event) => event.target.open && change();
  return h("details", { class: "profile", ontoggle }, h("summary", {}, "Profile"), meaning, h("div", { class: "actions" }, space, form), problem, lists);
}
