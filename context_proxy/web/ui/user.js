// What can be done with all the conversations of one end user.

import { userApi } from "./api.js";
import { openDialog } from "./dialog.js";
import { button, fill, h } from "./dom.js";
import { exportButton } from "./download.js";
import { count, number } from "./format.js";
import { profileView } from "./profile.js";
import { link } from "./route.js";

const MOST_NAMED = 10;

export const NOT_EXPORTED = "An export has every branch, but not the ledger, earlier system prompts or stored responses.";

function named(rows) {
  const more = rows.length > MOST_NAMED ? `, and ${number(rows.length - MOST_NAMED)} more` : "";
  return rows.slice(0, MOST_NAMED).map((row) => row.id).join(", ") + more;
}

function describeLoss(user, tenant, rows) {
  const shared = rows.filter((row) => row.shared);
  const loss = ` of the tenant ${tenant} will be removed: ${named(rows)}. This cannot be undone.`;
  const warning = `Shared with others, whose messages go too, and left out of the user's export: ${named(shared)}. Export these one by one to keep a copy.`;
  return [
    h("p", {}, `${count(rows.length, "conversation")} of `, h("strong", {}, user), loss),
    shared.length > 0 && h("p", { class: "loss" }, warning),
    h("p", {}, NOT_EXPORTED),
  ];
}

export const userLink = ({ user, tenant }) => h("a", { class: "quiet", href: link("", { user, tenant }) }, user);

/** `tenants` are those in view that have a user with this ID. In each it is another person. */
export function userActions(user, tenants, afterErasing) {
  if (tenants.length > 1) {
    const advice = "Several tenants have a user with this ID. Choose one to export or erase theirs:";
    return h("div", { class: "actions user muted" }, advice, tenants.map((tenant) => h("a", { href: link("", { user, tenant }) }, tenant)));
  }
  const [tenant] = tenants;
  const api = userApi(user, tenant);
  const problem = h("span", { class: "loss", role: "alert" });
  const confirmErasure = () => api.conversations().then(ask, (error) => fill(problem, error.message));
  const ask = (all) =>
    openDialog({
      title: "Erase this user?",
      body: describeLoss(user, tenant, all),
      confirm: "Erase",
      danger: true,
      submit: async () => {
        await api.erase();
        afterErasing();
      },
    });
  const buttons = [problem, exportButton("Export user", user, api.export), button("Erase user", confirmErasure)];
  return [h("div", { class: "actions user" }, buttons), profileView(api, { user, tenant })];
}
