// One conversation: its totals, its branches, and either its requests or its stored messages.

import { conversationApi, listConversations } from "./api.js";
import { costs, roughly } from "./bill.js";
import { branchChoice, storedView } from "./branches.js";
import { openDialog } from "./dialog.js";
import { button, figures, fill, h } from "./dom.js";
import { exportButton } from "./download.js";
import { count, number, time } from "./format.js";
import { loader, notice } from "./loading.js";
import { requestView } from "./request.js";
import { currentRoute, link, listLink, remember, whose } from "./route.js";
import { tabs } from "./tabs.js";
import { timeline } from "./timeline.js";
import { NOT_EXPORTED, userLink } from "./user.js";

const TITLE_CHARACTERS = 120; // the server cuts a title here

const task = ({ title }) => title && h("p", { class: "task", dir: "auto" }, title, title.length >= TITLE_CHARACTERS && "…");

function totals(overview) {
  const { original_tokens: original, forwarded_tokens: forwarded } = overview;
  const share = original > 0 && h("small", {}, ` ${Math.round((100 * forwarded) / original)}%`);
  const summariser = overview.summariser_input_tokens + overview.summariser_output_tokens;
  const estimated = overview.estimated_requests;
  const caveat = `≈ The provider reported no usable count for ${number(estimated)} of ${count(overview.requests, "request")}, so these hold estimates.`;
  const all = figures("", [
    ["Messages", number(overview.messages)],
    ["Requests", number(overview.requests)],
    ["Compressions", number(overview.compressions)],
    ["Original tokens", roughly(number(original), estimated || original !== forwarded), "What all requests would have held with no proxy"],
    ["Forwarded tokens", [roughly(number(forwarded), estimated), share], "What reached the model, in every round of every request"],
    ["Summariser tokens", number(summariser), "Read and written for summaries, index notes and query words"],
    ...costs(overview, estimated),
  ]);
  return h("div", { class: "totals" }, all, estimated > 0 && h("p", { class: "caveat" }, caveat));
}

function actions(api, overview, branches) {
  const where = branches.data.length > 1 ? ` on ${number(branches.data.length)} branches` : "";
  const loss = `${count(branches.messages, "message")}${where}, with every summary and the ledger. This cannot be undone.`;
  const owner = overview.user && `, of ${overview.user}${overview.shared ? " and others" : ""},`;
  const confirmDeletion = () =>
    openDialog({
      title: "Delete this conversation?",
      body: [h("p", {}, h("strong", {}, overview.id), owner, ` will be removed: ${loss}`), h("p", {}, NOT_EXPORTED)],
      confirm: "Delete",
      danger: true,
      submit: async () => {
        await api.delete();
        location.replace(listLink());
      },
    });
  return [exportButton("Export", overview.id, api.export), button("Delete", confirmDeletion)];
}

/** `usual` is the request that the page opens on. `onSelect` is told of every one that is selected. */
function requests(api, total, { first, usual, branchOf, onSelect }) {
  let selected, timer;
  const request = requestView(api, total, currentRoute().parameters, select, branchOf);
  const chart = timeline(api, total, select, branchOf);

  function mark(wanted) {
    selected = Math.min(Math.max(Math.round(wanted), 1), total);
    chart.select(selected);
    request.mark(selected);
    onSelect(selected);
  }

  function select(wanted) {
    const before = selected;
    mark(wanted);
    if (selected === before) return;
    // A held arrow key moves the mark at once, and loads only the request that it stops on.
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (!request.element.isConnected) return;
      remember({ request: selected === usual ? null : selected }); // the latest stays the latest
      request.show(selected);
    }, 100);
  }

  mark(first);
  request.show(selected);
  return [chart.element, request.element];
}

/** It opens on the newest branch's latest request, and so not on a side request that came later. */
function contents(api, overview, branches, parameters) {
  const byRequest = new Map(branches.flatMap((one) => one.requests.map((request) => [request, one])));
  const branchOf = (request) => byRequest.get(request);
  const usual = branches[0].requests.at(-1);
  let branch = branches.find(({ id }) => id === parameters.branch) ?? branches[0];
  let request = Number(parameters.request) || branch.requests.at(-1);
  let view;

  function onSelect(selected) {
    request = selected;
    branch = branchOf(selected) ?? branch;
    picker.mark(branch);
  }

  function show(wanted) {
    view = wanted;
    views.mark(view);
    picker.mark(branch);
    if (view === "messages") return fill(body, storedView(api, branch, currentRoute().parameters));
    if (overview.requests) return fill(body, requests(api, overview.requests, { first: request ?? overview.requests, usual, branchOf, onSelect }));
    const advice = "Its messages are stored, as after an import. Send the next one through the proxy, and refresh.";
    return fill(body, notice("No requests yet", h("p", {}, advice)));
  }

  function go(wanted) {
    show(wanted);
    if (view === "messages") remember({ view, branch: branch === branches[0] ? null : branch.id, request: null });
    else remember({ view: null, branch: null, request: request === usual ? null : request });
  }

  const body = h("div", { class: "stack" });
  const views = tabs("View", { requests: "Requests", messages: "Stored messages" }, go);
  const picker = branchChoice(branches, (chosen) => {
    branch = chosen;
    request = chosen.requests.at(-1);
    go(request ? view : "messages");
  });
  show(parameters.view === "messages" || !request ? "messages" : "requests");
  return [h("div", { class: "views" }, views.element, picker.element), body];
}

/** The overview and the branches or, where several tenants or users have the ID, theirs to choose from. */
async function find(id, parameters, signal) {
  try {
    const overview = await conversationApi(id, parameters).overview(signal);
    return { overview, branches: await conversationApi(id, whose(overview)).branches(signal) };
  } catch (error) {
    if (error.code !== "ambiguous_conversation") throw error;
    const { data } = await listConversations({ q: id, limit: 1000 }, signal);
    return { namesakes: data.filter((row) => row.id === id) };
  }
}

function choice(namesakes, parameters) {
  const label = ({ tenant, user, shared }) => [tenant, user, shared && "shared"].filter(Boolean).join(" · ");
  const option = (row) => h("li", {}, h("a", { href: link(row.id, { ...parameters, ...whose(row) }) }, label(row)));
  return notice("Several tenants or users have a conversation with this ID", h("ul", {}, namesakes.map(option)));
}

export function conversationView(id, parameters) {
  const about = h("span", { class: "muted about" });
  const tools = h("div", { class: "actions" });
  const body = h("div", { class: "stack" });
  loader(body)(
    (signal) => find(id, parameters, signal),
    ({ overview, branches, namesakes }) => {
      if (namesakes) return choice(namesakes, parameters);
      const api = conversationApi(id, whose(overview));
      const route = overview.route && `route ${overview.route}`;
      const facts = [`Tenant ${overview.tenant}`, route, `began ${time(overview.created)}`].filter(Boolean).join(" · ");
      fill(about, facts, overview.user && [" · user ", userLink(overview), overview.shared && " and others"]);
      fill(tools, actions(api, overview, branches));
      const damage = branches.damage && notice("This conversation is damaged", branches.damage.map((loss) => h("p", {}, loss)));
      return [task(overview), damage, totals(overview), contents(api, overview, branches.data, parameters)];
    },
  );
  const back = h("a", { class: "back", href: listLink() }, "Conversations");
  const heading = h("div", { class: "heading" }, back, h("h1", { tabindex: -1 }, id), about, tools);
  return h("div", { class: "stack" }, heading, body);
}
