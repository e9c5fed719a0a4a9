"""Regenerates docs/images/inspector*.png from the demo: python scripts/screenshots.py"""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Literal

from PIL import Image
from playwright.sync_api import Browser, expect, sync_playwright

IMAGES = Path(__file__).parent.parent / "docs" / "images"
WIDTH = 1360
THEMES: dict[str, Literal["light", "dark"]] = {"inspector.png": "light", "inspector-dark.png": "dark"}


@contextmanager
def demo() -> Iterator[str]:
    """Runs the demo, and yields the inspector's address."""
    command = [sys.executable, "-m", "context_proxy", "demo", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            addresses = (match[1] for line in process.stdout or () if (match := re.match(r"Inspector: (\S+)", line)))
            yield next(addresses, None) or sys.exit("The demo stopped before it gave the inspector's address.")
        finally:
            process.terminate()


def capture(browser: Browser, address: str, name: str) -> None:
    page = browser.new_page(viewport={"width": WIDTH, "height": 900}, color_scheme=THEMES[name], timezone_id="UTC")
    page.goto(address)
    expect(page.get_by_text("The model replied")).to_be_visible()
    expect(page.locator("[aria-busy]")).to_have_count(0)
    reply = page.locator(".reply").bounding_box()
    assert reply
    page.set_viewport_size({"width": WIDTH, "height": round(reply["y"] + reply["height"]) + 16})
    # A palette makes the file much smaller.
    Image.open(BytesIO(page.screenshot())).convert("RGB").quantize(
        method=Image.Quantize.MAXCOVERAGE, kmeans=10**6
    ).save(IMAGES / name, optimize=True)
    page.close()
    print(f"{IMAGES / name}: {(IMAGES / name).stat().st_size // 1000} KB")


def main() -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or sys.exit("chromium is not on PATH.")
    with demo() as address, sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-lcd-text"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        for name in THEMES:
            capture(browser, address, name)
        browser.close()


if __name__ == "__main__":
    main()
