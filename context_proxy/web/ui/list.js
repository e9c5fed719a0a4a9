// The conversations, the most recently active first.

import { listConversations } from "./api.js";
import { bill } from "./bill.js";
import { button, enable, h, searchBox } from "./dom.js";
import { number, range, time } from "./format.js";
import { storedKey } from "./key.js";
import { loader, notice } from "./loading.js";
import { link, remember, whose } from "./route.js";
import { table } from "./table.js";
import { userActions, userLink } from "./user.js";

const PAGE = 25;

export const name = (row) => [
  h("a", { href: link(row.id, whose(row)) }, row.id),
  h("div", { class: "muted excerpt", dir: "auto" }, row.title),
];
export const tenantLink = (tenant) => h("a", { class: "quiet", href: link("", { tenant }) }, tenant);

/** The columns that say whose conversations these are, where that can differ. */
export const owners = (rows, { sees_all: seesAll }) =>
  [
    seesAll && ["Tenant", "", (row) => tenantLink(row.tenant)],
    rows.some((row) => row.user) && ["User", "", (row) => row.user && [userLink(row), row.shared && " and others"]],
  ].filter(Boolean);

const FIGURES = [
  ["Route", "", (row) => row.route],
  ["Messages", "amount wide", (row) => number(row.messages)],
  ["Requests", "amount wide", (row) => number(row.requests)],
  ["Compressions", "amount wide", (row) => number(row.compressions)],
  ["Net saving", "amount", (row) => bill(row).saving],
  ["Last active", "amount muted", (row) => time(row.updated)],
];

const conversations = (page) => table([["Conversation", "name", name], ...owners(page.data, page), ...FIGURES], page.data);

function nothing(page, { q, user, tenant }) {
  const scope = `${user && " for this user"}${tenant && page.sees_all ? ` in the tenant ${tenant}` : ""}`;
  if (q) return notice(`No conversation matches${scope}`, h("p", {}, "The search looks at IDs, routes and the opening words."));
  return scope ? notice(`Nothing is stored${scope}`) : notice("No conversations yet", setUpAdvice(page));
}

export function setUpAdvice({ sees_all: seesAll }) {
  const scope = storedKey()
    ? "Only what was sent with the key in use is shown."
    : "If your client sends a key, enter the same one under Key.";
  return [
    h("p", {}, "Set your client's base URL to this address, send a request, and refresh."),
    h("p", {}, h("code", {}, new URL("../v1", location.href).href)),
    !seesAll && h("p", {}, scope),
  ];
}

export function listView({ q = "", tenant = "", user = "", pages = "" }) {
  const filter = { q, tenant, user };
  let cursors = ["", ...pages.split(",").filter(Boolean)]; // of every page up to the one shown
  let next = null;

  const results = h("div");
  const load = loader(results);
  const place = h("span", { class: "muted", role: "status" });
  const newer = button("Newer", () => show(cursors.slice(0, -1)));
  const older = button("Older", () => show([...cursors, next]));
  const pager = h("nav", { class: "pager", "aria-label": "Pages", hidden: true }, place, newer, older);
  const search = searchBox("Search conversations", q, (text) => narrow({ q: text }));
  const tenantBox = searchBox("Tenant (exact name)", tenant, (text) => narrow({ tenant: text }));
  tenantBox.hidden = true;
  const userBox = searchBox("User (exact ID)", user, (text) => narrow({ user: text }));

  function narrow(changes) {
    Object.assign(filter, changes);
    show([""]);
  }

  function show(wanted) {
    remember({ ...filter, pages: wanted.slice(1).join(",") });
    load(
      (signal) => listConversations({ ...filter, after: wanted.at(-1), limit: PAGE }, signal),
      (page) => {
        if (!page.data.length && wanted.length > 1) return show(wanted.slice(0, -1)); // its rows have been deleted
        [cursors, next] = [wanted, page.next];
        const before = (cursors.length - 1) * PAGE;
        place.textContent = page.data.length ? range(before + 1, before + page.data.length) : "";
        enable(newer, before > 0);
        enable(older, page.has_more);
        pager.hidden = !before && !page.has_more;
        tenantBox.hidden = !page.sees_all;
        if (!page.data.length) return nothing(page, filter);
        return [filter.user && userActions(filter.user, page.user_tenants, () => show([""])), conversations(page)];
      },
    );
  }

  show(cursors);
  const title = h("h1", { tabindex: -1 }, "Conversations");
  const heading = h("div", { class: "heading" }, title, search, userBox, tenantBox);
  return h("div", { class: "stack" }, heading, h("div", { class: "card" }, results, pager));
}
