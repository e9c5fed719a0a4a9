"""The manual is true: its examples run, its links lead somewhere, and its settings are the schema's."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from context_proxy.providers.routes import load_settings
from context_proxy.settings import loader
from context_proxy.settings.schema import Route, Settings
from testbed.process import answers, capped, eventually
from tests.support.programs import require

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
LIBRARY = ROOT / "docs/library.md"
HOW_IT_WORKS = ROOT / "docs/guide/how-it-works.md"
PRINTED_URL = "http://127.0.0.1:8000"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_shell_examples(page, url, folder):
    script = "".join(blocks(page, "sh")).replace(PRINTED_URL, url)
    if "curl" in script:
        require("curl")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-o", "pipefail", "-euc", script]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_settings_reference_has_every_setting_and_its_default():
    documented = dict(re.findall(r"^\| `([\w.]+)` \| ?(.*?) \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE))
    paths = [path for path in loader.setting_paths() if path[0] != "defaults" or len(path) == 1]
    names = {".".join(path).removeprefix("routes.") for path in paths}
    assert documented.keys() == names - {"server", "auth", "compression", "pin", "summary", "recall", "tools", "prices"}
    defaults = {**Settings().model_dump(mode="json"), **Route(name="x").model_dump(mode="json")}
    for name, default in documented.items():
        if default.startswith("`"):
            section, _, key = name.rpartition(".")
            assert yaml.safe_load(default.strip("`")) == (defaults[section] if section else defaults)[key], name


def test_every_settings_file_and_example_resolves(tmp_path):
    examples = [text for page in PAGES for text in blocks(page, "yaml")]
    assert examples
    for text in [*examples, *((ROOT / name).read_text() for name in ("proxy.yaml", "deploy/proxy.yaml"))]:
        (tmp_path / "example.yaml").write_text(text)
        environment = {name: name for name in re.findall(r"\$\{(\w+)", text)}
        assert load_settings(tmp_path / "example.yaml", environment).routes


@pytest.mark.parametrize("example", blocks(LIBRARY, "python"), ids=["OpenAI SDK", "streamed", "LiteLLM", "recall tool"])
def test_the_librarys_examples_run_and_store_their_turns(start, provider, tmp_path, example):
    shutil.copy(ROOT / "proxy.yaml", tmp_path)
    variables = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "any", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    command = [sys.executable, "-c", example]
    run = subprocess.run(command, cwd=tmp_path, env={**os.environ, **variables}, capture_output=True, text=True)
    assert "Understood." in run.stdout, run.stderr
    (stored,) = start({"store": f"sqlite:///{tmp_path}/context-proxy.db"}).conversations()
    assert stored["messages"] == len(provider.last.lines) + 1 == 2 * len(provider.seen)


def test_every_file_that_the_architecture_names_exists():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    files = [str(path) for folder in ("context_proxy", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert names
    assert [name for name in names if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in (LIBRARY, HOW_IT_WORKS) and (blocks(page, "python") or blocks(page, "sh"))],
    ids=lambda page: page.name,
)
def test_the_examples_run(start, tmp_path, page):
    """Blocks marked `console` need another program, a key or minutes, and are not run."""
    url = start(context_window=1900).url
    for code in blocks(page, "python"):
        if "langchain" not in code or find_spec("langchain_openai"):
            exec(code.replace(PRINTED_URL, url), {})
    run_shell_examples(page, url, tmp_path)


@pytest.fixture
def demo(tmp_path):
    """The address of a running `context-proxy demo`."""
    command = capped([sys.executable, "-m", "context_proxy", "demo", "--port", "0", "--no-browser"])
    log = tmp_path / "demo.log"
    with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, stdout=output) as process:
        try:
            address = eventually(lambda: re.search(r"(http://127.0.0.1:(\d+))/ui/", log.read_text()), 60)
            eventually(lambda: answers(int(address[2]), "/readyz"))
            yield address[1]
        finally:
            process.terminate()


def test_the_guide_shows_the_prompt_that_the_demo_makes(demo, tmp_path):
    messages = json.loads(run_shell_examples(HOW_IT_WORKS, demo, tmp_path))["messages"]
    assert f"the model would get {len(messages)}." in HOW_IT_WORKS.read_text()
    rest = " ".join(f"{message['role']} {message['content']}" for message in messages)
    for line in blocks(HOW_IT_WORKS, "text")[0].splitlines():
        shown = " ".join(line.removesuffix("...").split())
        assert shown in rest
        rest = rest[rest.index(shown) :]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
