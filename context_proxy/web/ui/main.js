// Shows the view that the address names.

import { conversationView } from "./conversation.js";
import { askForKey, storedKey } from "./key.js";
import { listView } from "./list.js";
import { currentRoute } from "./route.js";

const main = document.querySelector("main");
const keyButton = document.querySelector("#key");

function show() {
  const { id, parameters } = currentRoute();
  document.title = `${id || "Conversations"} · context-proxy`;
  keyButton.textContent = storedKey() ? "Key in use" : "Key";
  main.replaceChildren(id ? conversationView(id, parameters) : listView(parameters));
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
