// Numbers, money and times, as people read them.

import { h } from "./dom.js";

const formatter = (options) => new Intl.NumberFormat("en-GB", options).format;
const cents = formatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
const fractions = formatter({ maximumSignificantDigits: 2 });
const moment = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short" });

export const number = formatter({});
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const time = (seconds) => moment.format(seconds * 1000);
export const capital = (word) => word[0].toUpperCase() + word.slice(1);
export const range = (first, last) => (first === last ? number(first) : `${number(first)}–${number(last)}`);

export const dollars = (amount) => `$${amount >= 0.1 ? cents(amount) : fractions(amount)}`;

function outcome(amount, words) {
  if (!amount) return h("span", { class: "muted" }, "None");
  return h("span", { class: amount > 0 ? "gain" : "loss" }, `${words(Math.abs(amount))} ${amount > 0 ? "saved" : "lost"}`);
}

export const tokenSaving = (row) => outcome(row.saved_tokens, (amount) => count(amount, "token"));

/** In money where the model's price is known, and otherwise in tokens. */
export const saving = (row) => (row.saved_usd === null ? tokenSaving(row) : outcome(row.saved_usd, dollars));
