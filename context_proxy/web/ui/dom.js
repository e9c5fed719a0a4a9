// Builds elements. A string child becomes a text node, so nothing that a conversation holds can become markup.

const SVG = "http://www.w3.org/2000/svg";

const present = (children) => children.flat(Infinity).filter(Boolean);

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.replace(/^on/, ""), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

export const h = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS(SVG, tag), attributes, children);

export const fill = (element, ...children) => element.replaceChildren(...present(children));

/** Unlike a disabled button, one that is switched off with `enable` keeps the keyboard's focus. */
export function button(label, action, attributes = {}) {
  const onclick = () => element.getAttribute("aria-disabled") !== "true" && action();
  const element = h("button", { type: "button", onclick, ...attributes }, label);
  return element;
}

export const enable = (element, enabled) => element.setAttribute("aria-disabled", String(!enabled));

/** A row of labelled figures, from [label, value, explanation] entries. */
export function figures(className, entries) {
  const figure = ([label, value, title]) => h("div", { title }, h("dt", {}, label), h("dd", {}, value));
  return h("dl", { class: `figures ${className}` }, entries.filter(Boolean).map(figure));
}

/** Calls `search` once the typing pauses. */
export function searchBox(label, value, search) {
  let timer;
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => input.isConnected && search(input.value.trim()), 200);
  };
  const input = h("input", { type: "search", "aria-label": label, placeholder: label, maxlength: 256, value, oninput });
  return input;
}
