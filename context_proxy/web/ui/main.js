// Shows the view that the address names.

import { readStatus } from "./api.js";
import { conversationView } from "./conversation.js";
import { askForKey, storedKey } from "./key.js";
import { listView } from "./list.js";
import { overviewView } from "./overview.js";
import { currentRoute } from "./route.js";

const main = document.querySelector("main");
const keyButton = document.querySelector("#key");
const tenantLabel = document.querySelector("#tenant");
let naming;

/** If this fails, so does the view, which says why. */
async function nameTenant() {
  naming?.abort();
  const { signal } = (naming = new AbortController());
  const status = await readStatus(signal).catch(() => null);
  if (signal.aborted) return;
  tenantLabel.textContent = !status ? "" : status.sees_all ? "Every tenant" : `Tenant: ${status.tenant}`;
}

function show() {
  const { id, parameters, isOverview } = currentRoute();
  document.title = `${id || (isOverview ? "Overview" : "Conversations")} · context-proxy`;
  keyButton.textContent = storedKey() ? "Key in use" : "Key";
  document.querySelector("#overview").ariaCurrent = isOverview ? "page" : null;
  document.querySelector("#list").ariaCurrent = isOverview ? null : "page";
  if (id) main.replaceChildren(conversationView(id, parameters));
  else main.replaceChildren(isOverview ? overviewView(parameters) : listView(parameters));
  nameTenant();
}

addEventListener("hashchange", () => {
  show();
  scrollTo(0, 0);
  main.querySelector("h1").focus();
});
addEventListener("keychange", show);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.closest("input, dialog")) return;
  event.preventDefault();
  main.querySelector("input[type=search]")?.focus();
});
document.querySelector("#refresh").addEventListener("click", show);
keyButton.addEventListener("click", () => askForKey());
show();
