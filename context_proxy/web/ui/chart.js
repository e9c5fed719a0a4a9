// Draws ledger rows: original against forwarded tokens, under the limit. Each series is one path, however long.

import { fill, svg } from "./dom.js";
import { compact, number } from "./format.js";

const HEIGHT = 176;
const [TOP, RIGHT, BOTTOM, LEFT] = [12, 18, 24, 52];
const FLOOR = HEIGHT - BOTTOM;

/** The smallest round step that covers `span` in so many steps. */
export function roundStep(span, steps, least = 1) {
  const rough = Math.max(least, span / steps);
  const unit = 10 ** Math.floor(Math.log10(rough));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
}

export function multiples(step, from, to) {
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, place) => (first + place) * step);
}

function verticalScale(least, most, logarithmic) {
  const place = (share) => FLOOR - Math.min(share, 1) * (FLOOR - TOP);
  if (!logarithmic) {
    const top = Math.max(most, 1) * 1.04;
    return { y: (value) => place(value / top), ticks: multiples(roundStep(top, 6), 0, top) };
  }
  const log = (value) => Math.log10(Math.max(value, 1));
  const [low, high] = [log(least) - 0.5, log(most) + 0.15];
  const ticks = multiples(1, Math.floor(low), high)
    .flatMap((power) => (high - low < 2 ? [1, 2, 5] : [1]).map((factor) => factor * 10 ** power))
    .filter((value) => value >= 1 && log(value) >= low && log(value) <= high);
  return { y: (value) => place((log(value) - low) / (high - low)), ticks };
}

export function chart(choose, hover) {
  let shown; // the rows and their scales
  let marked;
  const cursor = svg("g", { class: "cursor" });
  const guide = svg("path", { class: "guide" });
  const element = svg("svg", {
    height: HEIGHT,
    "aria-hidden": "true",
    onclick: (event) => choose(rowAt(event).number),
    onpointermove: (event) => point(rowAt(event)),
    onpointerleave: () => point(null),
  });
  new ResizeObserver(() => shown && element.isConnected && render()).observe(element);

  const width = () => Math.max(element.getBoundingClientRect().width, 200) - LEFT - RIGHT;

  function rowAt(event) {
    const share = (event.clientX - element.getBoundingClientRect().left - LEFT) / width();
    return shown.rows[Math.round(Math.min(Math.max(share, 0), 1) * (shown.rows.length - 1))];
  }

  function point(row) {
    guide.setAttribute("d", row ? `M${shown.x(row.number)},${TOP}V${FLOOR}` : "");
    hover(row);
  }

  function mark(row) {
    marked = row;
    if (!row) return fill(cursor);
    const x = shown.x(row.number);
    const dot = (kind) => svg("circle", { class: kind, cx: x, cy: shown.y(row[`${kind}_tokens`]), r: 4 });
    fill(cursor, svg("path", { d: `M${x},${TOP - 6}V${FLOOR}` }), dot("original"), dot("forwarded"));
  }

  function render() {
    const { rows, y, ticks, showsLimit } = shown;
    const [first, last, span] = [rows[0].number, rows.at(-1).number, width()];
    const x = (shown.x = (at) => LEFT + span * (last > first ? (at - first) / (last - first) : 0.5));
    const half = last > first ? span / (last - first) / 2 : span / 2;
    const line = (kind) => `M${rows.map((row) => `${x(row.number)},${y(row[`${kind}_tokens`])}`).join("L")}`;
    const path = (kind, pieces) => pieces.length > 0 && svg("path", { class: kind, d: [pieces].flat().join("") });
    const limit = rows.map((row, place) => {
      if (row.budget === null || row.budget > shown.most) return "";
      const [from, to] = [Math.max(LEFT, x(row.number) - half), Math.min(LEFT + span, x(row.number) + half)];
      const joined = (rows[place - 1]?.budget ?? Infinity) <= shown.most;
      return `${joined ? "V" : `M${from},`}${y(row.budget)}H${to}`;
    });
    const size = rows.length > 150 ? 3.5 : 5.5;
    const diamond = (row) =>
      `M${x(row.number)},${y(row.forwarded_tokens) - size}l${size},${size}l${-size},${size}l${-size},${-size}z`;
    const triangle = (row) => `M${x(row.number)},${FLOOR - 1.6 * size}l${size},${1.6 * size}h${-2 * size}z`;
    const band = (row) => {
      const reach = Math.min(Math.max(half, 1.5), 12);
      return `M${x(row.number) - reach},${TOP}h${2 * reach}V${FLOOR}h${-2 * reach}z`;
    };
    const requests = multiples(roundStep(last - first, span / 70), first, last);
    fill(
      element,
      path("degraded", rows.filter((row) => row.action === "degraded").map(band)),
      path("grid", ticks.map((value) => `M${LEFT},${y(value)}h${span}`)),
      ticks.map((value) => svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, compact(value))),
      requests.map((at) => svg("text", { x: x(at), y: HEIGHT - 7, "text-anchor": "middle" }, number(at))),
      path("area", `${line("forwarded")}V${FLOOR}H${x(first)}z`),
      showsLimit && path("limit", limit),
      path("original", line("original")),
      path("forwarded", line("forwarded")),
      guide,
      cursor,
      path("compression", rows.filter((row) => row.compression).map(diamond)),
      path("lookup", rows.filter((row) => row.lookups > 0).map(triangle)),
    );
    mark(rows.includes(marked) ? marked : undefined);
  }

  /** A limit that is far above every request is left out, since it would flatten both lines. */
  function draw(rows, logarithmic) {
    const sizes = rows.flatMap((row) => [row.original_tokens, row.forwarded_tokens]);
    const largest = Math.max(...sizes);
    const limits = rows.map((row) => row.budget).filter((limit) => limit !== null && limit <= 4 * largest);
    const most = Math.max(largest, ...limits);
    shown = { rows, most, showsLimit: limits.length > 0, ...verticalScale(Math.min(...sizes), most, logarithmic) };
    render();
    return { showsLimit: limits.includes(rows.at(-1).budget) };
  }

  return { element, draw, mark };
}
