// The chart's card: which stretch of requests it shows, its legend, and its keyboard.

import { chart } from "./chart.js";
import { button, enable, fill, h } from "./dom.js";
import { count, number, range } from "./format.js";
import { loader } from "./loading.js";

const STRETCH = 500;
const FLATTENING_RATIO = 20; // past this, a linear scale presses the forwarded line onto the axis

const key = (kind, label) => h("li", { class: `key ${kind}` }, label);

function legend(rows, limit, showsLimit) {
  return [
    key("original", "Original"),
    key("forwarded", "Forwarded"),
    limit !== null && key("limit", `Limit ${number(limit)}${showsLimit ? "" : " (far above)"}`),
    key("compression", "Compression"),
    rows.some((row) => row.lookups > 0) && key("lookup", "Look-up"),
    rows.some((row) => row.action === "degraded") && key("degraded", "Degraded"),
  ];
}

function events(row) {
  const lookups = row.lookups > 0 && count(row.lookups, "look-up");
  return [row.compression && "a compression", lookups, row.action === "degraded" && "degraded"].filter(Boolean);
}

function describe(row, branch) {
  const sizes = `${number(row.original_tokens)} original, ${number(row.forwarded_tokens)} forwarded`;
  const aside = branch && branch.kind !== "newest" ? ` (${branch.name.toLowerCase()})` : "";
  return [`Request ${number(row.number)}${aside}: ${sizes}`, ...events(row)].join(", ");
}

export function timeline(api, total, choose, branchOf) {
  let rows = [];
  let first = 0;
  let selected = total;
  let scaleIsChosen = false;

  const keys = h("ul", { class: "legend" });
  const readout = h("span", { class: "muted readout" });
  const logarithmic = h("input", { type: "checkbox", onchange: rescale });
  const place = h("span", { class: "muted" });
  const earlier = button("Earlier", () => choose(first - 1));
  const later = button("Later", () => choose(first + STRETCH));
  const plot = chart(choose, (row) => fill(readout, row && describe(row, branchOf(row.number))));
  const frame = h("div");
  const load = loader(frame);
  const bounds = { "aria-valuemin": 1, "aria-valuemax": total };
  const slider = h("div", { class: "chart", role: "slider", tabindex: 0, "aria-label": "Request", ...bounds, onkeydown }, frame);

  function onkeydown(event) {
    if (event.target !== slider || event.altKey || event.ctrlKey || event.metaKey) return;
    const marked = rows.filter((row) => events(row).length > 0).map((row) => row.number);
    const target = {
      ArrowLeft: selected - 1,
      ArrowDown: selected - 1,
      ArrowRight: selected + 1,
      ArrowUp: selected + 1,
      Home: 1,
      End: total,
      PageUp: marked.findLast((at) => at < selected) ?? first - 1,
      PageDown: marked.find((at) => at > selected) ?? first + STRETCH,
    }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    choose(target);
  }

  function rescale() {
    scaleIsChosen = true;
    draw();
  }

  function draw() {
    if (!rows.length) return;
    const latest = rows.findLast((row) => branchOf(row.number)?.kind === "newest") ?? rows.at(-1);
    fill(keys, legend(rows, latest.budget, plot.draw(rows, logarithmic.checked).showsLimit));
    mark();
  }

  function mark() {
    const row = rows.find((candidate) => candidate.number === selected);
    slider.setAttribute("aria-valuenow", selected);
    slider.setAttribute("aria-valuetext", row ? describe(row, branchOf(selected)) : `Request ${number(selected)}`);
    plot.mark(row);
  }

  function showStretch() {
    // Stretches are counted back from the latest request, so the one that opens first is full.
    first = Math.max(1, total - (Math.floor((total - selected) / STRETCH) + 1) * STRETCH + 1);
    const last = Math.min(total, first + STRETCH - 1);
    place.textContent = `${range(first, last)} of ${number(total)}`;
    enable(earlier, first > 1);
    enable(later, last < total);
    const page = { start: first - 1, limit: last - first + 1 };
    load(
      (signal) => api.ledger(page, signal),
      ({ data }) => {
        rows = data;
        const most = (field) => Math.max(...rows.map((row) => row[field]));
        if (!scaleIsChosen) logarithmic.checked = most("original_tokens") > FLATTENING_RATIO * most("forwarded_tokens");
        draw();
        return plot.element;
      },
    );
  }

  function select(wanted) {
    selected = wanted;
    if (!first || selected < first || selected >= first + STRETCH) showStretch();
    mark();
  }

  const paging = total > STRETCH && h("div", { class: "actions" }, place, earlier, later);
  const scale = h("label", { class: "muted" }, logarithmic, "Log scale");
  const header = h("header", {}, h("h2", {}, "Tokens per request"), keys, readout, scale, paging);
  return { element: h("section", { class: "card timeline" }, header, slider), select };
}
