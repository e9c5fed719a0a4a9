// The caller's key. It lives in sessionStorage, so it is gone when the tab closes.

import { openDialog } from "./dialog.js";
import { h } from "./dom.js";

const NAME = "context-proxy-key";

export const storedKey = () => sessionStorage.getItem(NAME);

function store(key) {
  if (!/^[ -~]*$/.test(key)) throw new Error("A key holds only printable ASCII characters.");
  if (key) sessionStorage.setItem(NAME, key);
  else sessionStorage.removeItem(NAME);
  dispatchEvent(new Event("keychange"));
}

export function askForKey(refused = false) {
  const input = h("input", { type: "password", autocomplete: "off", required: true });
  openDialog({
    title: "Enter a key",
    body: [
      refused && h("p", { class: "loss" }, "The proxy did not accept that key."),
      h("p", {}, "A client's key shows that client's conversations, and the admin key shows everyone's."),
      h("label", {}, "Key", input),
      h("p", { class: "muted" }, "It is kept until this tab closes, and sent to this proxy alone."),
    ],
    confirm: "Use this key",
    submit: () => store(input.value.trim()),
    extra: storedKey() && { label: "Forget the key", action: () => store("") },
  });
}
