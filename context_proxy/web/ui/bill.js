// What a request or a conversation cost, as entries for `figures`.

import { h } from "./dom.js";
import { dollars, number, saving } from "./format.js";

const price = new Intl.NumberFormat("en-GB", { minimumFractionDigits: 2, maximumFractionDigits: 4 }).format;

export const roughly = (value, isEstimate) => (isEstimate ? h("span", { class: "estimate" }, "≈ ", value) : value);

export function costs(row, isEstimate) {
  const { cost_usd: cost, cost_without_proxy_usd: without } = row;
  const net = "Net of look-ups, the summariser and, where the price is known, of the prompt cache";
  return [
    cost !== null && ["Cost", roughly(dollars(cost), isEstimate), "With the proxy: every round, and the summariser"],
    without !== null && ["Without the proxy", roughly(dollars(without), true), "Worked out, since those requests were never sent"],
    ["Net saving", roughly(saving(row), row.saved_usd ?? row.saved_tokens), net],
  ];
}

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
