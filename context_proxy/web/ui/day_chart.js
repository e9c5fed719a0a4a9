// Two bars for each day: without the proxy, and with it.

import { multiples, roundStep } from "./chart.js";
import { fill, svg } from "./dom.js";

const HEIGHT = 200;
const [TOP, RIGHT, BOTTOM, LEFT] = [12, 18, 24, 64];
const FLOOR = HEIGHT - BOTTOM;
const LABEL_WIDTH = 64;
const WIDEST_BAR = 22;
const shortDay = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", timeZone: "UTC" });

/** `days` have `day`, `without` and `withProxy`, and `words` spells an amount, on an axis with its step. */
export function dayChart(days, words) {
  const element = svg("svg", { height: HEIGHT, "aria-hidden": "true" });
  const top = 1.04 * Math.max(...days.flatMap((day) => [day.without, day.withProxy])) || 1;
  const y = (amount) => FLOOR - (Math.max(amount, 0) / top) * (FLOOR - TOP);
  const step = roundStep(top, 4, 0);
  const ticks = multiples(step, 0, top);

  function render() {
    const span = Math.max(element.getBoundingClientRect().width, 200) - LEFT - RIGHT;
    const slot = span / days.length;
    const width = Math.min(slot * 0.4, WIDEST_BAR);
    const labelEvery = Math.ceil(LABEL_WIDTH / slot);
    const bar = (kind, x, amount) => svg("rect", { class: kind, x, y: y(amount), width, height: FLOOR - y(amount) });
    const bars = ({ day, without, withProxy }, place) => {
      const middle = LEFT + slot * (place + 0.5);
      const label = shortDay.format(Date.parse(day));
      const isLabelled = (days.length - 1 - place) % labelEvery === 0;
      return svg(
        "g",
        {},
        svg("title", {}, `${label}: about ${words(without)} without the proxy, ${words(withProxy)} with it`),
        svg("rect", { class: "slot", x: middle - slot / 2, y: TOP, width: slot, height: FLOOR - TOP }),
        bar("without", middle - width, without),
        bar("with", middle, withProxy),
        isLabelled && svg("text", { x: middle, y: HEIGHT - 7, "text-anchor": "middle" }, label),
      );
    };
    fill(
      element,
      svg("path", { class: "grid", d: ticks.map((amount) => `M${LEFT},${y(amount)}h${span}`).join("") }),
      ticks.map((amount) => svg("text", { x: LEFT - 8, y: y(amount) + 4, "text-anchor": "end" }, words(amount, step))),
      days.map(bars),
    );
  }

  new ResizeObserver(() => element.isConnected && render()).observe(element);
  return element;
}
