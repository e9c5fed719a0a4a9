// What the proxy cost and saved, what is not working, and where the money went.

import { readCostliest, readStatus, readUsage } from "./api.js";
import { bill, BILL_COLUMNS, roughly } from "./bill.js";
import { dayChart } from "./day_chart.js";
import { button, figures, h } from "./dom.js";
import { compact, count, dollars, number, placesFor, time } from "./format.js";
import { arms, groups } from "./groups.js";
import { name, owners, setUpAdvice } from "./list.js";
import { loader, notice } from "./loading.js";
import { link, remember } from "./route.js";
import { table } from "./table.js";

const DAY_MS = 86_400_000;
const isoDay = (milliseconds) => new Date(milliseconds).toISOString().slice(0, 10);
const monthStart = (now, back) => Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - back);

// Each gives its first and its last day, in UTC.
const PERIODS = {
  month: ["This month", (now) => [isoDay(monthStart(now, 0)), isoDay(now)]],
  last: ["Last month", (now) => [isoDay(monthStart(now, 1)), isoDay(monthStart(now, 0) - DAY_MS)]],
  quarter: ["90 days", (now) => [isoDay(now - 89 * DAY_MS), isoDay(now)]],
};

// What each degraded mode means for a request. The log has the cause.
const TROUBLES = {
  summariser_failure: ["The summariser is failing", "Digests stand in for summaries. The log has the cause, and summary.route chooses another model."],
  embedding_failure: ["Embeddings are failing", "Recall goes by words alone."],
  notes_failure: ["Index notes are failing", "Recall goes on without them."],
  query_words_failure: ["Query words are failing", "Recall goes on without them."],
  store_failure: ["The store is failing", "Only requests that bring their whole history are served."],
  store_damage: ["A stored conversation is damaged", "The log names it, and its page says what is lost."],
  overflow: ["The provider takes less than was thought", "Prompts are kept smaller. Set the route's context_window."],
  quirk: ["The provider refused a prompt's form", "Prompts now follow its rule."],
  fallback: ["The provider is failing", "Requests go to a fallback."],
  silent_truncation: ["The provider cuts prompts short", "Set the route's context_window."],
  oversize: ["A conversation or a user's memory is very large", "Only one such stays in memory. Raise server.cache_mb or server.user_memory_mb."],
  limit_passed: ["Instructions and tools crowd the history", "Prompts pass compression.max_tokens. Raise it, or offer fewer tools."],
  pin_dropped: ["A task or a rule found no room", "It was summarised. Raise pin.max_tokens or the route's limits."],
  broken_stream: ["A provider's stream broke", "Its client got an error."],
  overload: ["Too many large requests are open", "Some get 503. Raise server.in_flight_mb, or add a replica."],
  cut_short: ["A request outlasted a shutdown", "Its client got an error. Raise server.drain_seconds."],
};

function troubles({ degraded }) {
  if (!degraded.length) return h("p", { class: "calm muted" }, "No degraded mode is in force.");
  const line = ({ kind, route, last_seen: seen }) => {
    const [title, effect] = TROUBLES[kind] ?? [kind, ""];
    const where = route && [" on the route ", h("code", {}, route)];
    return h("li", {}, h("strong", {}, title), where, `. ${effect} `, h("span", { class: "muted" }, `Last seen ${time(seen)}.`));
  };
  const title = h("header", {}, h("h2", {}, "Degraded modes in force"), h("span", { class: "muted" }, "The log has the cause of each."));
  return h("section", { class: "card troubles", "aria-label": "Degraded modes" }, title, h("ul", {}, degraded.map(line)));
}

function totals(total) {
  const isPriced = total.cost_usd !== null;
  const { cost, without, saving } = bill(total);
  const { original_tokens: original, forwarded_tokens: forwarded, estimated_requests: estimated } = total;
  return figures("totals", [
    isPriced && ["Without the proxy", without, "The whole history, with the caching that was seen"],
    isPriced && ["With the proxy", cost, "Input and output, with summaries and look-ups"],
    ["Net saving", saving],
    ["Requests", number(total.requests)],
    ["Original tokens", roughly(compact(original), estimated || original !== forwarded)],
    ["Forwarded tokens", roughly(compact(forwarded), estimated)],
  ]);
}

function caveats({ requests, estimated_requests: estimated, unpriced_requests: unpriced }) {
  const of = (some) => `${number(some)} of ${count(requests, "request")}`;
  const texts = [
    estimated > 0 && `The figures of ${of(estimated)} are estimates: the provider gave no count, or the prices are another version's.`,
    unpriced > 0 && `No price is known for ${of(unpriced)}, which the bill leaves out. A route's prices setting gives one.`,
  ].filter(Boolean);
  return texts.length > 0 && h("p", { class: "muted" }, texts.join(" "));
}

function byDay(usage, [from, to]) {
  const isPriced = usage.total.cost_usd !== null;
  const fields = isPriced ? ["cost_without_proxy_usd", "cost_usd"] : ["original_tokens", "forwarded_tokens"];
  const found = new Map(usage.data.map((row) => [row.key, row]));
  const days = [];
  for (let moment = Date.parse(from); moment <= Date.parse(to); moment += DAY_MS) {
    const [without, withProxy] = fields.map((field) => found.get(isoDay(moment))?.[field] ?? 0);
    days.push({ day: isoDay(moment), without, withProxy });
  }
  const key = (kind, label) => h("li", { class: "key" }, h("span", { class: `swatch ${kind}` }), label);
  const legend = h("ul", { class: "legend" }, key("without", "Without the proxy (estimated)"), key("with", "With the proxy"));
  const rows = table([["Day (UTC)", "name", (row) => row.key], ...BILL_COLUMNS], usage.data.toReversed());
  return h(
    "section",
    { class: "card days", "aria-label": "By day" },
    h("header", {}, h("h2", {}, isPriced ? "The bill by day" : "Tokens by day"), legend),
    dayChart(days, isPriced ? (amount, step) => dollars(amount, step && placesFor(step, 1)) : compact),
    h("details", {}, h("summary", {}, "As a table"), rows),
  );
}

function costliest(rows, status) {
  const note = h("span", { class: "muted" }, "Those with a request in this period, and their totals for all time.");
  const header = h("header", {}, h("h2", {}, "The costliest conversations"), note, h("a", { href: link("") }, "See all"));
  const columns = [["Conversation", "name", name], ...owners(rows, status), ...BILL_COLUMNS];
  return h("section", { class: "card costliest", "aria-label": "The costliest conversations" }, header, table(columns, rows));
}

export function overviewView({ period = "month" }) {
  const state = h("div");
  const cards = h("div", { class: "stack" });
  const load = loader(cards);
  const chips = Object.entries(PERIODS).map(([id, [label]]) => [id, button(label, () => show(id), { class: "chip" })]);

  async function read([from, to], signal) {
    const status = await readStatus(signal);
    state.replaceChildren(troubles(status)); // first, since it needs no store
    const usage = await readUsage({ from, to }, signal);
    if (!usage.data.length) return { status, isNew: !(await readUsage({ by: "arm" }, signal)).total.requests };
    const [byArm, top] = await Promise.all([readUsage({ from, to, by: "arm" }, signal), readCostliest({ from, to }, signal)]);
    return { status, usage, byArm: byArm.data, top: top.data };
  }

  function show(chosen) {
    remember({ period: chosen === "month" ? "" : chosen });
    for (const [id, chip] of chips) chip.setAttribute("aria-pressed", String(id === chosen));
    const days = PERIODS[chosen][1](new Date());
    load(
      (signal) => read(days, signal),
      ({ status, isNew, usage, byArm, top }) => {
        if (usage) {
          return [
            totals(usage.total),
            caveats(usage.total),
            byArm[0].requests > 0 && arms(byArm),
            byDay(usage, days),
            groups({ from: days[0], to: days[1] }, status),
            top.length > 0 && costliest(top, status),
          ];
        }
        const others = h("p", {}, h("a", { href: link("") }, "See all conversations"));
        return h("div", { class: "card" }, notice("No request in this period", isNew && setUpAdvice(status), others));
      },
    );
  }

  show(Object.hasOwn(PERIODS, period) ? period : "month");
  const periods = h("div", { class: "actions", role: "group", "aria-label": "Period" }, chips.map(([, chip]) => chip));
  const heading = h("div", { class: "heading" }, h("h1", { tabindex: -1 }, "Overview"), periods);
  return h("div", { class: "stack overview" }, heading, state, cards);
}
