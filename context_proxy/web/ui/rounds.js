// The rounds of a reply in which the model used the recall tool: what it said, what it asked for, and what it got.

import { button, h } from "./dom.js";
import { number } from "./format.js";
import { block, passage } from "./message.js";

const OUTCOMES = { found: "Found", miss: "Nothing found", error: "Error" };

function lookupBlock(lookup, note, showMessage) {
  const link = (index) =>
    button(`#${number(index + 1)}`, () => showMessage(index), {
      class: "link",
      "aria-label": `Show message ${number(index + 1)}`,
    });
  const result = h("p", { class: "label" }, OUTCOMES[lookup.outcome]);
  return block(
    { kind: "lookup", title: "Look-up", note },
    h("div", { class: "arguments" }, passage(lookup.arguments)),
    h("div", { class: `quote ${lookup.outcome}` }, result, passage(lookup.result)),
    lookup.messages.length > 0 && h("p", { class: "reason quoted" }, "Quotes", lookup.messages.map(link)),
  );
}

/** This request's own rounds. The last of them is the reply. */
export function ownRounds(rounds, showMessage) {
  return rounds.map((round, place) => {
    const isLast = place === rounds.length - 1;
    const note = `round ${place + 1} of ${rounds.length}`;
    const title = isLast ? "The model replied" : "The model said";
    const unsent = isLast ? "the result waits for the next request" : "the result could not be forwarded";
    return [
      (round.text || isLast) && block({ kind: isLast ? "reply" : "said", title, note }, passage(round.text)),
      round.lookups.map((lookup) => lookupBlock(lookup, round.results_forwarded ? note : unsent, showMessage)),
    ];
  });
}

/** An earlier reply, as it was forwarded in the place of the client's copy. */
export function replayedRounds({ start, rounds }, showMessage) {
  const said = { kind: "kept", title: "Assistant", index: start, badge: true };
  return rounds.map((round) => [
    round.text && block(said, passage(round.text)),
    round.lookups.map((lookup) => lookupBlock(lookup, `replayed with message ${number(start + 1)}`, showMessage)),
  ]);
}
