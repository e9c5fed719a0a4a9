// A table of rows, from [label, class, cell] columns. On a narrow screen each cell shows its own label.

import { h } from "./dom.js";

export function table(columns, rows) {
  const head = columns.map(([label, kind]) => h("th", { scope: "col", class: kind }, label));
  const line = (row) => h("tr", {}, columns.map(([label, kind, cell]) => h("td", { class: kind, "data-label": label }, cell(row))));
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.map(line)));
}
