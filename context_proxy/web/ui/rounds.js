// What came after the prompt: the reply, and those of its look-ups whose results the prompt does not hold.

import { h } from "./dom.js";
import { frame } from "./message.js";
import { content, outcomeBadge, passage, quotes } from "./text.js";

function lookupFrame(lookup, note, showMessage) {
  return frame(
    { kind: "lookup", title: lookup.tool === "context_recall" ? "Look-up" : "Tool look-up", badges: outcomeBadge(lookup.outcome), note },
    h("div", { class: "arguments" }, passage(lookup.arguments)),
    h("div", { class: "quote" }, passage(lookup.result)),
    quotes(lookup.messages, showMessage),
  );
}

export function afterThePrompt({ rounds, reply, offers_tool: offersTool, tools }, showMessage) {
  if (!rounds.length) return frame({ kind: "reply", title: "The model replied" }, content(reply));
  return rounds.map((round, place) => {
    const isLast = place === rounds.length - 1;
    if ((offersTool || tools) && !isLast) return null; // it is in the prompt, unless the tool was withdrawn
    const note = `round ${place + 1} of ${rounds.length}`;
    const heading = isLast ? { kind: "reply", title: "The model replied" } : { kind: "said", title: "The model said" };
    const unsent = isLast ? "the result waits for the next request" : "the tool was withdrawn, so the result was not forwarded";
    return [
      (round.blocks.length > 0 || isLast) && frame({ ...heading, note }, content(round.blocks)),
      round.lookups.map((lookup) => lookupFrame(lookup, round.results_forwarded ? note : unsent, showMessage)),
    ];
  });
}
