// What the model got: the messages of the prompt in order, as the proxy lays them out, and then the reply.

import { fill, h } from "./dom.js";
import { count, number, range } from "./format.js";
import { loader } from "./loading.js";
import { badge, frame, pinBadge, sentMessage, speaker } from "./message.js";
import { pager } from "./pager.js";
import { afterThePrompt } from "./rounds.js";
import { currentRoute, link } from "./route.js";
import { VIEWS, content, passage } from "./text.js";

const PAGE = 20;
const MOST_SUMMARY_ROWS = 2;

const opener = (label, note) => h("summary", {}, label, note && h("span", { class: "muted note" }, note));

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
  const ontoggle = (event) => event.target.open && !list.firstChild && show(0);
  return h("details", { ontoggle }, opener(label, note), h("div", { class: "drawer" }, preface, pages.element, list));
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

/** Each summary opens onto the messages behind it. Many of them share one row. */
function behindTheSummary({ explain, prompt, showMessage }) {
  const messages = (start, end) => `message${end - start > 1 ? "s" : ""} ${range(start + 1, end)}`;
  function row({ start, end, text, forwarded_text: forwarded, tokens }) {
    const fetchPage = (page, signal) => explain({ from: start, to: end, start: page, limit: PAGE }, signal);
    const render = (message) => sentMessage(message, { showMessage });
    const why = prompt.request.action === "degraded" ? "no summary was ready" : "the route has no summariser";
    if (text === undefined) return drawer(`Digest of ${messages(start, end)}`, why, fetchPage, render);
    const note = forwarded === text ? count(tokens, "token") : "cut to fit";
    const quote = h("div", { class: "quote summarised" }, passage(forwarded));
    return drawer(`Summary of ${messages(start, end)}`, note, fetchPage, render, quote);
  }
  const rows = foldedSpans(prompt).map(row);
  if (rows.length <= MOST_SUMMARY_ROWS) return rows;
  const digests = rows.length - prompt.summaries.length;
  const summaries = prompt.summaries.length === 1 ? "1 summary" : `${number(prompt.summaries.length)} summaries`;
  const label = `${summaries}${digests ? ` and ${count(digests, "digest")}` : ""} of ${messages(prompt.superseded, prompt.folded)}`;
  return h("details", {}, opener(label), h("div", { class: "nested" }, rows));
}

/** The user's other conversations that passages came from. */
function rememberedFrom(sources) {
  const { tenant, user } = currentRoute().parameters;
  const linkTo = ({ conversation }) => h("a", { href: link(conversation, { tenant, user }) }, conversation);
  const links = sources.filter(({ conversation }) => conversation !== null).map(linkTo);
  const gone = sources.length - links.length;
  return h(
    "p",
    { class: "muted" },
    links.length > 0 && ["From this user's other conversations: ", links.map((one, place) => [place > 0 && ", ", one]), ". "],
    gone > 0 && `The model also got passages of ${count(gone, "conversation")}, since deleted or shared. They cannot be shown.`,
  );
}

/** Where tools are loaded on demand: those that the model had, by their reason. */
function toolsRow({ total, loaded }) {
  const groups = [...Map.groupBy(loaded, (tool) => tool.reason)];
  const list = ([reason, tools]) => [
    h("p", { class: "reason" }, reason),
    h("p", { class: "text" }, tools.map(({ name }, place) => [place > 0 && ", ", h("code", {}, name)])),
  ];
  const rest = h("p", { class: "reason" }, "The definitions pass tools.max_tokens, so the model could load the others with context_tools.");
  const label = opener(`${number(loaded.length)} of ${count(total, "tool")}`, "loaded on demand");
  return h("div", { class: "message shortened" }, h("details", {}, label, h("div", { class: "drawer" }, groups.map(list), rest)));
}

/** The last source is the message that any others were put into. */
function headingOf({ role, name, sources, clears }, prompt) {
  const { origin, index } = sources.at(-1);
  const title = speaker({ role, name });
  if (origin === "system") return { kind: "kept", title: "System prompt" };
  if (origin === "summary") {
    const note = `as ${role}, for ${count(prompt.folded - prompt.superseded, "message")}`;
    return { kind: "summarised", title: "Summary message", note };
  }
  if (origin === "filler") return { kind: "said", title, note: "a filler, which keeps the roles in order" };
  if (origin === "lookup") return { kind: "lookup", title, note: "a look-up in this request" };
  if (origin === "replay") return { kind: "lookup", title, note: `replayed with message ${number(index + 1)}` };
  const own = sources.filter((source) => source.origin === "message");
  const kind = own.every((source) => source.whole) ? "kept" : "shortened";
  const pins = [...new Set(own.map((source) => source.pinned))].map(pinBadge);
  const note = (own.length > 1 && "merged into one message") || (clears && "shown until the next user message");
  const inserts = sources.filter((source) => source.origin === "insert");
  const added = inserts.map((source) => `${source.kind.replaceAll("_", " ")} added, ${count(source.tokens, "token")}`);
  const notes = [note, ...added].filter(Boolean).join("; ");
  return { kind, title, indexes: own.map((source) => source.index), badges: [badge(kind), pins], note: notes };
}

function promptMessage(entry, context) {
  const origins = entry.sources.map((source) => source.origin);
  const remembered = entry.sources.flatMap((source) => source.remembered_from ?? []);
  const view = origins.length > 1 ? VIEWS.composed : VIEWS.plain;
  return frame(
    headingOf(entry, context.prompt),
    content(entry.blocks, { view, showMessage: context.showMessage, thinking: entry.thinking }),
    remembered.length > 0 && rememberedFrom(remembered),
    origins.includes("summary") && behindTheSummary(context),
  );
}

/** The outline's messages are shown. Those between them open on demand. */
function promptMessages(context) {
  function between(from, to) {
    async function fetchPage(start, signal) {
      const { data } = await context.fetchPrompt({ start: from + start, limit: Math.min(PAGE, to - from - start) }, signal);
      return { data, start, total: to - from };
    }
    const row = () => drawer(count(to - from, "recent message"), "", fetchPage, (entry) => promptMessage(entry, context));
    return to > from && h("div", { class: "message kept" }, row());
  }
  const { data, total } = context.prompt;
  const after = (place) => (data[place]?.position ?? -1) + 1;
  return [
    data.map((entry, place) => [between(after(place - 1), entry.position), promptMessage(entry, context)]),
    between(after(data.length - 1), total),
  ];
}

/** `showMessage` follows a link to a message. `announce` gets the prompt, or null if it could not be loaded. */
export function forwardedPane(api, showMessage, announce) {
  const size = h("span", { class: "muted" });
  const list = h("div");
  const load = loader(list);

  function show(request) {
    const explain = (selection, signal) => api.explain(request, selection, signal);
    const fetchPrompt = (page, signal) => api.prompt(request, page, signal);
    const attempt = (signal) =>
      fetchPrompt({ outline: true }, signal).catch((error) => {
        if (!signal.aborted) {
          announce(null);
          fill(size);
        }
        throw error;
      });
    load(attempt, (prompt) => {
      announce(prompt);
      fill(size, count(prompt.total, "message"), prompt.offers_tool && ", with the recall tool");
      const tools = prompt.tools && toolsRow(prompt.tools);
      return [tools, promptMessages({ prompt, explain, fetchPrompt, showMessage }), afterThePrompt(prompt, showMessage)];
    });
  }

  const header = h("header", {}, h("h3", {}, "The model got"), size);
  return { element: h("section", { class: "pane", "aria-label": "The model got" }, header, list), show };
}
