// The bill of a period by tenant, route or user, and the two arms of `observe`.

import { readUsage } from "./api.js";
import { asPlanned, bill, BILL_COLUMNS, roughly, saved } from "./bill.js";
import { button, figures, fill, h } from "./dom.js";
import { count, number, percent } from "./format.js";
import { tenantLink } from "./list.js";
import { loader, notice } from "./loading.js";
import { pager } from "./pager.js";
import { currentRoute, remember } from "./route.js";
import { table } from "./table.js";
import { userLink } from "./user.js";

const PAGE = 10;

const GROUPS = {
  tenant: () => [["Tenant", "name", (row) => tenantLink(row.key)]],
  route: () => [["Route", "name", (row) => row.key]],
  user: (seesAll) => [
    ["User", "name", (row) => userLink({ user: row.key, tenant: row.tenant })],
    ...(seesAll ? [["Tenant", "", (row) => tenantLink(row.tenant)]] : []),
  ],
};

export function groups(period, { sees_all: seesAll }) {
  const [results, note] = [h("div"), h("span", { class: "muted" })];
  const load = loader(results);
  const chips = Object.keys(GROUPS).map((by) => [by, button(`By ${by}`, () => (remember({ by }), show(by)), { class: "chip" })]);

  function paged({ by, data }) {
    const losses = data.filter((row) => saved(row) < 0);
    const rows = [...losses, ...data.filter((row) => saved(row) >= 0)];
    const order = losses.length ? `${number(losses.length)} of ${count(rows.length, by)} had a loss. Losses come first.` : "The costliest first.";
    note.textContent = `${order}${by === "user" ? " Deleted conversations, and those with no user, are left out." : ""}`;
    if (!rows.length) return notice("No stored request of this period names a user");
    const [shown, pages] = [h("div"), pager("Pages", PAGE, (start) => turnTo(start))];
    function turnTo(start) {
      const page = rows.slice(start, start + PAGE);
      fill(shown, table([...GROUPS[by](seesAll), ...BILL_COLUMNS], page));
      pages.update({ start, total: rows.length, data: page });
    }
    turnTo(0);
    return [shown, pages.element];
  }

  function show(by) {
    for (const [id, chip] of chips) chip.setAttribute("aria-pressed", String(id === by));
    load((signal) => readUsage({ ...period, by }, signal), paged);
  }

  const { by } = currentRoute().parameters;
  show(Object.hasOwn(GROUPS, by) ? by : seesAll ? "tenant" : "route");
  const choice = h("div", { class: "actions", role: "group", "aria-label": "Grouping" }, chips.map(([, chip]) => chip));
  return h("section", { class: "card groups", "aria-label": "Who saved" }, h("header", {}, h("h2", {}, "Who saved"), note, choice), results);
}

function arm(title, about, row, isPlan) {
  const { cost, without, saving } = bill(row, { isPlan });
  const whole = row.cost_without_proxy_usd;
  const share = whole > 0 && saved(row) !== 0 && h("small", { class: "muted" }, ` (${percent(Math.abs(row.saved_usd) / whole)})`);
  const entries = row.requests > 0 && [
    ["Forwarded tokens a request", roughly(number(Math.round(row.forwarded_tokens / row.requests)), row.estimated_requests)],
    ["Uncompressed", without],
    ["Compressed", cost],
    (!isPlan || row.saved_usd !== null) && ["Net saving", [saving, share]],
  ];
  const heading = [h("h3", {}, title), h("p", { class: "muted" }, about)];
  return h("div", { class: "arm", role: "group", "aria-label": title }, heading, figures("", [["Requests", number(row.requests)], ...(entries || [])]));
}

export function arms([observed, compressed]) {
  const both = [
    arm("Observed", "Sent whole, and compressed only on paper.", asPlanned(observed), true),
    arm("Compressed", "All other requests, of every route.", compressed, false),
  ];
  return h("section", { class: "card arms", "aria-label": "Arms" }, both);
}
