// One request: its ledger, and what the client sent beside what the model got.

import { costs, modelAndPrices, roughly } from "./bill.js";
import { button, enable, figures, fill, h } from "./dom.js";
import { count, number, time } from "./format.js";
import { forwardedPane } from "./forwarded.js";
import { badge } from "./message.js";
import { sentPane } from "./sent.js";
import { tabs } from "./tabs.js";

function verdict({ request: row, compressed }) {
  if (row.action === "degraded") return ["degraded", "Degraded", "A summary was not ready, so a digest stood in for it."];
  if (row.arm === "observed") return ["kept", "Observed", "The route's observe setting had it sent whole, since it fits the window."];
  if (row.action === "none") return ["kept", "Unchanged", "It was within the limits, so nothing was left out."];
  if (row.compression) return ["summarised", "Compression", `${row.auto ? "More" : "It passed a limit, so more"} was folded or shortened.`];
  if (compressed) return ["summarised", "Compressed", "It keeps the layout of an earlier compression."];
  if (row.tools_left_out) return ["summarised", "Compressed", "Some of its tools were left to be loaded on demand."];
  return ["recalled", "Added to", "No message was left out, and the proxy added text."];
}

function lookups(row) {
  const total = (field) => number(row.rounds.slice(0, -1).reduce((sum, round) => sum + round[field], 0));
  const earlier = `${total("input_tokens")} in (${total("cached_tokens")} cached), ${total("output_tokens")} out`;
  return [
    row.lookups > 0 && ["Look-ups", number(row.lookups), "Calls that the proxy answered itself, to recall text or to load tools"],
    row.rounds.length > 1 && [count(row.rounds.length - 1, "earlier round"), earlier, "Tokens that the look-ups added"],
  ];
}

function ledger({ request: row, causes }) {
  const { summariser_input_tokens: read, summariser_output_tokens: written } = row;
  const tokens = (amount) => roughly(number(amount), row.estimated);
  const sizes = figures("ledger", [
    ["Original", roughly(number(row.original_tokens), row.estimated || row.action !== "none"), "Tokens that it would have held with no proxy"],
    ["Forwarded", tokens(row.forwarded_tokens), "Tokens that reached the model, in the last round if there were several"],
    ["Limit", row.budget === null ? "Unknown" : number(row.budget), "The most tokens that could be forwarded"],
    ["Cached", tokens(row.cached_tokens), "Tokens read from the prompt cache"],
    ...lookups(row),
    ["Summariser", `${number(read)} in, ${number(written)} out`, "Tokens spent on summaries, index notes and query words since the request before"],
    ["Request ID", h("code", {}, row.id), "Its X-Request-Id, which the log has too"],
  ]);
  const isUncounted = row.estimated && !causes.some(({ cause }) => cause.startsWith("count"));
  const advice = row.protocol === "chat" && " A stream has one under stream_usage: true.";
  const caveat = h("p", { class: "caveat" }, "≈ The provider reported no usable count for this request, so its figures are estimates.", advice);
  const reasons = causes.map(({ cause, reason }) => h("p", { class: "caveat" }, cause.startsWith("count") && "≈ ", reason));
  const unpriced = h("p", { class: "caveat" }, "A model that the proxy called for it has no price, so its calls are not in the cost.");
  const dollars = figures("ledger", [...modelAndPrices(row), ...costs(row, row.estimated || row.priced_as)]);
  const auto = row.auto && h("p", { class: "caveat auto" }, "Under max_tokens: auto. ", row.auto);
  return [auto, sizes, dollars, isUncounted && caveat, reasons, row.lacks_a_price && unpriced];
}

/** `branchOf` gives a request's branch, from its number. */
export function requestView(api, total, parameters, choose, branchOf) {
  let selected;
  const onchange = () => choose(input.valueAsNumber || selected);
  const input = h("input", { type: "number", min: 1, max: total, "aria-label": "Request number", onchange });
  const previous = button("Previous", () => choose(selected - 1), { "aria-label": "Previous request" });
  const next = button("Next", () => choose(selected + 1), { "aria-label": "Next request" });
  const status = h("p", { class: "verdict" });
  const account = h("div");

  const sent = sentPane(api, parameters, () => showPane("sent"));
  const forwarded = forwardedPane(api, sent.showMessage, (prompt) => {
    if (!prompt) return [status, account].forEach((element) => fill(element));
    const row = prompt.request;
    const [kind, label, meaning] = verdict(prompt);
    const when = h("span", { class: "muted" }, time(row.time));
    const branch = branchOf(row.number);
    const aside = branch && branch.kind !== "newest" && badge("aside", branch.name);
    fill(status, aside, badge(kind, label), h("span", {}, meaning), when);
    fill(account, ledger(prompt));
  });

  const title = h("h2", {}, "Request ", input, h("span", { class: "muted" }, ` of ${number(total)}`));
  const header = h("header", {}, title, status, h("div", { class: "actions" }, previous, next));
  const panes = h("div", { class: "panes" }, sent.element, forwarded.element);
  // Only a narrow screen shows these, and one pane at a time.
  const paneTabs = tabs("Side of the request", { sent: "The client sent", got: "The model got" }, showPane);
  function showPane(name) {
    panes.dataset.shown = name;
    paneTabs.mark(name);
  }
  showPane("sent");
  return {
    element: h("section", { class: "card request" }, header, account, paneTabs.element, panes),
    mark(wanted) {
      input.value = selected = wanted;
      enable(previous, selected > 1);
      enable(next, selected < total);
    },
    show(wanted) {
      sent.show(wanted);
      forwarded.show(wanted);
    },
  };
}
