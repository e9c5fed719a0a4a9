// A button that saves an export as a file.

import { button, fill, h } from "./dom.js";

/** `read` gives the export as a blob. The result is the button, after a place for its failure. */
export function exportButton(label, name, read) {
  const problem = h("span", { class: "loss", role: "alert" });
  async function download() {
    try {
      const href = URL.createObjectURL(await read());
      h("a", { href, download: `${name.replace(/[^\p{L}\p{N}._-]+/gu, "_")}.json` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      fill(problem);
    } catch (error) {
      fill(problem, `The export failed. ${error.message}`);
    }
  }
  return [problem, button(label, download)];
}
