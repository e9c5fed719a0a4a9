// One conversation: its totals, its chart, and the request that is selected there.

import { conversationApi, listConversations } from "./api.js";
import { openDialog } from "./dialog.js";
import { button, figures, fill, h } from "./dom.js";
import { exportButton } from "./download.js";
import { count, number, saving, time } from "./format.js";
import { loader, notice } from "./loading.js";
import { requestView } from "./request.js";
import { link, remember } from "./route.js";
import { timeline } from "./timeline.js";
import { userLink } from "./user.js";

function totals(overview) {
  const { original_tokens: original, forwarded_tokens: forwarded } = overview;
  const share = original > 0 && h("small", {}, ` ${Math.round((100 * forwarded) / original)}%`);
  const summariser = overview.summariser_input_tokens + overview.summariser_output_tokens;
  return figures("totals", [
    ["Messages", number(overview.messages)],
    ["Requests", number(overview.requests)],
    ["Compressions", number(overview.compressions)],
    ["Original tokens", number(original), "What all requests would have held with no proxy"],
    ["Forwarded tokens", [number(forwarded), share], "What reached the model, in every round of every request"],
    ["Summariser tokens", number(summariser), "Read and written for summaries, index notes and query words"],
    ["Net saving", saving(overview), "Net of look-ups, the summariser and, where the price is known, of the prompt cache"],
  ]);
}

function actions(api, overview) {
  const loss = `${count(overview.messages, "message")}, with every summary and the ledger. This cannot be undone.`;
  const confirmDeletion = () =>
    openDialog({
      title: "Delete this conversation?",
      body: h("p", {}, h("strong", {}, overview.id), ` will be removed: ${loss}`),
      confirm: "Delete",
      danger: true,
      submit: async () => {
        await api.delete();
        location.replace(link(""));
      },
    });
  return [exportButton("Export", overview.id, api.export), button("Delete", confirmDeletion)];
}

function requests(api, overview, parameters) {
  if (!overview.requests) {
    const advice = "Its messages are stored, as after an import. Send the next one through the proxy, and refresh.";
    return notice("No requests yet", h("p", {}, advice));
  }
  let selected, timer;
  const request = requestView(api, overview.requests, parameters, select);
  const chart = timeline(api, overview.requests, select);

  function mark(wanted) {
    selected = Math.min(Math.max(Math.round(wanted), 1), overview.requests);
    chart.select(selected);
    request.mark(selected);
  }

  function select(wanted) {
    const before = selected;
    mark(wanted);
    if (selected === before) return;
    // A held arrow key moves the mark at once, and loads only the request that it stops on.
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (!request.element.isConnected) return;
      remember({ request: selected < overview.requests ? selected : null }); // the latest stays the latest
      request.show(selected);
    }, 100);
  }

  mark(Number(parameters.request) || overview.requests);
  request.show(selected);
  return [chart.element, request.element];
}

/** The overview or, where several tenants use the ID, theirs to choose from. */
async function find(id, tenant, signal) {
  try {
    return { overview: await conversationApi(id, tenant).overview(signal) };
  } catch (error) {
    if (error.code !== "ambiguous_conversation") throw error;
    const { data } = await listConversations({ q: id, limit: 1000 }, signal);
    return { namesakes: data.filter((row) => row.id === id) };
  }
}

function choice(namesakes, parameters) {
  const option = ({ id, tenant }) => h("li", {}, h("a", { href: link(id, { ...parameters, tenant }) }, tenant));
  return notice("Several tenants have a conversation with this ID", h("ul", {}, namesakes.map(option)));
}

export function conversationView(id, parameters) {
  const about = h("span", { class: "muted about" });
  const tools = h("div", { class: "actions" });
  const body = h("div", { class: "stack" });
  loader(body)(
    (signal) => find(id, parameters.tenant, signal),
    ({ overview, namesakes }) => {
      if (namesakes) return choice(namesakes, parameters);
      const api = conversationApi(id, overview.tenant);
      const route = overview.route && `route ${overview.route}`;
      const facts = [`Tenant ${overview.tenant}`, route, `began ${time(overview.created)}`].filter(Boolean).join(" · ");
      fill(about, facts, overview.user && [" · user ", userLink(overview), overview.shared && " and others"]);
      fill(tools, actions(api, overview));
      return [totals(overview), requests(api, overview, parameters)];
    },
  );
  const back = h("a", { class: "back", href: link("") }, "Conversations");
  const heading = h("div", { class: "heading" }, back, h("h1", { tabindex: -1 }, id), about, tools);
  return h("div", { class: "stack" }, heading, body);
}
