// Light or dark. The system decides until the toggle is used, and again once the two agree.

const NAME = "context-proxy-theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const toggle = document.querySelector("#theme");

const system = () => (systemIsDark.matches ? "dark" : "light");
const current = () => localStorage.getItem(NAME) ?? system();
const other = () => (current() === "dark" ? "light" : "dark");

function apply() {
  document.documentElement.dataset.theme = current();
  toggle.textContent = other() === "dark" ? "Dark" : "Light";
  toggle.setAttribute("aria-label", `Switch to the ${other()} theme`);
}

toggle.addEventListener("click", () => {
  if (other() === system()) localStorage.removeItem(NAME);
  else localStorage.setItem(NAME, other());
  apply();
});
systemIsDark.addEventListener("change", apply);
apply();
