// What the model got, in order: the system prompt, the summary message, the kept messages, its look-ups and its reply.

import { fill, h } from "./dom.js";
import { capital, count, range } from "./format.js";
import { loader } from "./loading.js";
import { block, passage, sentMessage, systemPrompt } from "./message.js";
import { pager } from "./pager.js";
import { ownRounds, replayedRounds } from "./rounds.js";
import { currentRoute, link } from "./route.js";

const PAGE = 20;
const MOST_PINS = 500; // the largest page that the server gives

/** A row that opens onto pages of messages, which are loaded only then. */
function drawer(label, note, fetchPage, renderMessage, preface) {
  const list = h("div");
  const load = loader(list);
  const pages = pager(`Pages of ${label.toLowerCase()}`, PAGE, show);
  function show(start) {
    load(
      (signal) => fetchPage(start, signal),
      (page) => {
        pages.update(page);
        return page.data.map((message) => renderMessage(message));
      },
    );
  }
  const summary = h("summary", {}, label, h("span", { class: "muted note" }, note));
  const ontoggle = (event) => event.target.open && !list.firstChild && show(0);
  return h("details", { ontoggle }, summary, h("div", { class: "drawer" }, preface, pages.element, list));
}

/** The summaries, and between them the spans that had none yet. */
function foldedSpans({ summaries, superseded, folded }) {
  const spans = [];
  let start = superseded;
  for (const summary of [...summaries, { start: folded }]) {
    if (summary.start > start) spans.push({ start, end: summary.start });
    if (summary.end) spans.push(summary);
    start = summary.end;
  }
  return spans;
}

function summaryMessage(explain, prompt) {
  const behind = ({ start, end, text, tokens }) =>
    drawer(
      `${text === undefined ? "Extract" : "Summary"} of message${end - start > 1 ? "s" : ""} ${range(start + 1, end)}`,
      text === undefined ? "no summary was ready" : count(tokens, "token"),
      (page, signal) => explain({ from: start, to: end, start: page, limit: PAGE }, signal),
      sentMessage,
      text !== undefined && h("div", { class: "quote summarised" }, passage(text)),
    );
  const note = `stands for ${count(prompt.folded - prompt.superseded, "message")}`;
  const body = [passage(prompt.summary_message, { size: 480 }), foldedSpans(prompt).map(behind)];
  return block({ kind: "summarised", title: "Summary message", note }, body);
}

/** The user's other conversations that passages came from. */
function rememberedFrom(sources) {
  const { tenant } = currentRoute().parameters;
  const linkTo = ({ conversation }) => h("a", { href: link(conversation, { tenant }) }, conversation);
  const links = sources.filter(({ conversation }) => conversation !== null).map(linkTo);
  const gone = sources.length - links.length;
  return h(
    "p",
    { class: "muted" },
    links.length > 0 && ["From this user's other conversations: ", links.map((one, place) => [place > 0 && ", ", one]), ". "],
    gone > 0 && `The model also got passages of ${count(gone, "conversation")}, since deleted or shared. They cannot be shown.`,
  );
}

function forwardedMessage(message) {
  const { index, role, fate, pinned, text, forwarded_text: forwarded, recalled_text: recalled } = message;
  const label = h("p", { class: "label" }, "Recalled, and put in front of this message");
  const kind = fate === "shortened" || forwarded !== text ? "shortened" : "kept";
  return block(
    { kind, title: capital(role), index, badge: true, pinned },
    recalled && h("div", { class: "quote recalled" }, label, passage(recalled.trimEnd(), { size: 840 })),
    message.remembered_from.length > 0 && rememberedFrom(message.remembered_from),
    passage(forwarded),
  );
}

/**
 * The pinned messages, the replayed replies, the latest message and the one that carries the recalled text are shown.
 * The rest open on demand.
 */
function keptMessages(explain, { prompt, pins, carrier }, showMessage) {
  const stretch = (from, to) => {
    const fetchPage = (start, signal) => explain({ forwarded: true, from, to, start, limit: PAGE }, signal);
    const row = drawer(count(to - from, "recent message"), "", fetchPage, forwardedMessage);
    return to > from && h("div", { class: "message kept" }, row);
  };
  const isReplayed = ({ index }) => prompt.replays.some(({ start, end }) => start <= index && index < end);
  // The latest message may be one of the pins.
  const messages = new Map([...pins, carrier, ...prompt.data].filter(Boolean).map((one) => [one.index, one]));
  const shown = [
    ...[...messages.values()]
      .filter((message) => !isReplayed(message))
      .map((message) => ({ start: message.index, end: message.index + 1, blocks: forwardedMessage(message) })),
    ...prompt.replays.map((replay) => ({ ...replay, blocks: replayedRounds(replay, showMessage) })),
  ].sort((one, other) => one.start - other.start);
  return shown.map(({ start, blocks }, place) => [
    stretch(Math.max(prompt.folded, shown[place - 1]?.end ?? 0), start),
    blocks,
  ]);
}

async function fetchPrompt(explain, signal) {
  const prompt = await explain({ forwarded: true, start: -1 }, signal);
  const pins = prompt.pinned.length ? (await explain({ pinned: true, limit: MOST_PINS }, signal)).data : [];
  const index = prompt.recalled_into.at(-1);
  if (index === undefined || index < prompt.folded || index === prompt.data[0].index) return { prompt, pins };
  return { prompt, pins, carrier: (await explain({ from: index, to: index + 1 }, signal)).data[0] };
}

/** `showMessage` follows a look-up's link. `announce` gets the request's ledger row, or null if it could not be loaded. */
export function forwardedPane(api, showMessage, announce) {
  const size = h("span", { class: "muted" });
  const list = h("div");
  const load = loader(list);

  function render(explain, answer) {
    const { prompt } = answer;
    announce(prompt.request);
    const contents = `${prompt.summary_message ? "a summary and " : ""}${count(prompt.total, "message")}`;
    fill(size, contents, prompt.offers_tool && ", with the recall tool");
    return [
      prompt.system.map(systemPrompt),
      prompt.summary_message && summaryMessage(explain, prompt),
      prompt.total > 0 && keptMessages(explain, answer, showMessage),
      prompt.rounds.length > 0
        ? ownRounds(prompt.rounds, showMessage)
        : block({ kind: "reply", title: "The model replied" }, passage(prompt.reply)),
    ];
  }

  function show(request) {
    const explain = (selection, signal) => api.explain(request, selection, signal);
    const attempt = (signal) =>
      fetchPrompt(explain, signal).catch((error) => {
        if (!signal.aborted) {
          announce(null);
          fill(size);
        }
        throw error;
      });
    load(attempt, (answer) => render(explain, answer));
  }

  const header = h("header", {}, h("h3", {}, "The model got"), size);
  return { element: h("section", { class: "pane", "aria-label": "The model got" }, header, list), show };
}
