// What a request, a conversation or a row of usage cost, with and without the proxy.

import { h } from "./dom.js";
import { count, dollars, number, placesFor } from "./format.js";

const LEAST = 1e-7; // dollars; less is an error of rounding

const price = new Intl.NumberFormat("en-GB", { minimumFractionDigits: 2, maximumFractionDigits: 4 }).format;

export const roughly = (value, isEstimate) => (isEstimate ? h("span", { class: "estimate" }, "≈ ", value) : value);

function outcome(amount, words, [gained, lost]) {
  if (!amount) return h("span", { class: "muted" }, "None");
  return roughly(h("span", { class: amount > 0 ? "gain" : "loss" }, `${words(Math.abs(amount))} ${amount > 0 ? gained : lost}`), true);
}

const tokensSaved = (row) =>
  row.saved_tokens ?? row.original_tokens - row.forwarded_tokens - row.summariser_input_tokens - row.summariser_output_tokens;

/** In money where the model's price is known, and otherwise in tokens. A loss is negative. */
export const saved = (row) => (row.saved_usd === null ? tokensSaved(row) : Math.abs(row.saved_usd) < LEAST ? 0 : row.saved_usd);

/**
 * A row's `cost`, `without` and `saving`. They are rounded alike, so that they add up as shown.
 * Wherever the two bills differ, one of them was never sent: so it is an estimate, and so is the saving.
 */
export function bill(row, { isEstimate = row.estimated_requests, isPlan = false } = {}) {
  const { cost_usd: cost, cost_without_proxy_usd: without } = row;
  const [amount, verbs] = [saved(row), isPlan ? ["would be saved", "would be lost"] : ["saved", "lost"]];
  const isPriced = row.saved_usd !== null;
  const places = Math.max(placesFor(cost, 2), placesFor(without, 2), placesFor(isPriced && amount, without === null ? 2 : 1));
  const shown = (exact) => Math.round(exact * 10 ** places) / 10 ** places;
  const money = (exact, isRough) =>
    exact === null ? h("span", { class: "muted" }, "No price") : roughly(dollars(shown(exact), places), isRough);
  const difference = amount && without !== null ? shown(without) - shown(cost) : amount;
  return {
    cost: money(cost, isEstimate || (isPlan && amount)),
    without: money(without, isEstimate || (!isPlan && amount)),
    saving: outcome(difference, isPriced ? (some) => dollars(some, places) : (some) => count(some, "token"), verbs),
  };
}

export const BILL_COLUMNS = [
  ["Requests", "amount wide", (row) => number(row.requests)],
  ["Without the proxy", "amount", (row) => bill(row).without],
  ["With the proxy", "amount", (row) => bill(row).cost],
  ["Net saving", "amount", (row) => bill(row).saving],
];

export function costs(row, isEstimate) {
  const { cost, without, saving } = bill(row, { isEstimate });
  return [
    row.cost_usd !== null && ["Cost", cost, "With the proxy: every round, and the summariser"],
    row.cost_without_proxy_usd !== null && ["Without the proxy", without, "The whole history, with the caching that was seen"],
    ["Net saving", saving, "Net of look-ups, the summariser and, where the price is known, of the prompt cache"],
    row.would_save_usd != null && ["If compressed", bill(asPlanned(row), { isPlan: true }).saving],
  ];
}

/** The dollars of an observed row, had it been compressed. */
export const asPlanned = (row) => ({
  ...row,
  saved_usd: row.would_save_usd,
  cost_usd: row.cost_usd === null ? null : row.cost_usd - row.would_save_usd,
});

export function modelAndPrices({ model, prices, priced_as: standIn, output_tokens: output, estimated }) {
  const names = { input: "in", cache_read: "cached", cache_write: "to cache", output: "out" };
  const differs = (name) => !name.startsWith("cache") || prices[name] !== prices.input;
  const listed = prices && Object.keys(names).filter(differs).map((name) => `$${price(prices[name])} ${names[name]}`);
  return [
    model && ["Model", model],
    model && ["Prices per million tokens", listed ? listed.join(", ") : "Unknown", "Set them with the route's prices"],
    standIn && ["Prices estimated as those of", standIn, "The model table lacks this version"],
    output !== null && ["Output", roughly(number(output), estimated), "Tokens that the model wrote"],
  ];
}
