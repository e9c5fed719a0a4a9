// What can be done with all the conversations of one end user.

import { userApi } from "./api.js";
import { openDialog } from "./dialog.js";
import { button, h } from "./dom.js";
import { exportButton } from "./download.js";
import { link } from "./route.js";

export const userLink = ({ user, tenant }) => h("a", { class: "quiet", href: link("", { user, tenant }) }, user);

/** `rows` are some of the user's conversations. One ID in two tenants is two people, so they must agree on one. */
export function userActions(user, rows, afterErasing) {
  const tenants = new Set(rows.map((row) => row.tenant));
  if (tenants.size > 1) {
    const advice = "Several tenants have a user with this ID. Choose a tenant to export or erase theirs.";
    return h("div", { class: "actions user muted" }, advice);
  }
  const [tenant] = tenants;
  const api = userApi(user, tenant);
  const loss = ` of the tenant ${tenant} will be removed, including those shared with others. This cannot be undone.`;
  const confirmErasure = () =>
    openDialog({
      title: "Erase this user?",
      body: h("p", {}, "Every conversation of ", h("strong", {}, user), loss),
      confirm: "Erase",
      danger: true,
      submit: async () => {
        await api.erase();
        afterErasing();
      },
    });
  const buttons = [exportButton("Export user", user, api.export), button("Erase user", confirmErasure)];
  return h("div", { class: "actions user" }, buttons);
}
