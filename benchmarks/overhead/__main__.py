"""Compares the proxy's overhead with the floor's and with LiteLLM's, against one loopback provider."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import uvloop

from benchmarks.overhead import report, servers
from benchmarks.overhead.client import BenchmarkError, allow_many_sockets
from benchmarks.overhead.measuring import Contender, Result, measure
from benchmarks.overhead.meters import hardware
from benchmarks.overhead.targets import LABELS
from benchmarks.overhead.workloads import FULL, QUICK, Schedule

_NAMES = [name for name in LABELS if name != "direct"]


def compare(
    names: Collection[str], schedule: Schedule, postgres: str = "", litellm: Path = Path("litellm")
) -> dict[str, Result]:
    """The provider is always measured alone too, as the base of added latency."""
    with (
        tempfile.TemporaryDirectory(prefix="overhead-") as place,
        servers.provider(Path(place, "provider")) as provider,
    ):
        contenders = [
            Contender("direct", lambda: nullcontext(provider)),
            Contender("floor", lambda: servers.floor(Path(place, "floor"), provider)),
            Contender("proxy", lambda: servers.proxy(Path(place, "proxy"), provider), compresses=True),
            Contender("postgres", lambda: servers.proxy(Path(place, "postgres"), provider, postgres), compresses=True),
            Contender("sdk", lambda: servers.sdk_relay(Path(place, "sdk"), provider)),
            Contender("litellm", lambda: servers.litellm_proxy(Path(place, "litellm"), provider, litellm)),
        ]
        return uvloop.run(measure([one for one in contenders if one.name in (*names, "direct")], provider, schedule))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--litellm-proxy", type=Path, metavar="PATH", help="bin/litellm of its own environment")
    parser.add_argument("--postgres", metavar="URL", help="a database to throw away: the run's rows stay in it")
    parser.add_argument("--only", metavar="NAMES", help=f"some of {','.join(_NAMES)}")
    parser.add_argument("--quick", action="store_true", help="a trial run, too short to publish")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    absent = {"postgres": not options.postgres, "litellm": not options.litellm_proxy}
    possible = [name for name in _NAMES if not absent.get(name)]
    options.only = options.only.split(",") if options.only else possible
    if unknown := set(options.only) - set(possible):
        parser.error(f"cannot run {', '.join(sorted(unknown))}. These flags allow {','.join(possible)}")
    if options.litellm_proxy and not options.litellm_proxy.is_file():
        parser.error(f"there is no file {options.litellm_proxy}")
    return options


def _versions(options: argparse.Namespace) -> str:
    versions = [f"context-proxy {version('context-proxy')}", f"LiteLLM SDK {version('litellm')}"]
    if "litellm" in options.only and (python := options.litellm_proxy.with_name("python")).exists():
        script = "from importlib.metadata import version; print(version('litellm'))"
        versions.append(f"LiteLLM proxy {subprocess.check_output([python, '-c', script], text=True).strip()}")
    return ", ".join(versions)


def main() -> None:
    options = _options()
    schedule, setting = QUICK if options.quick else FULL, {"hardware": hardware(), "versions": _versions(options)}
    allow_many_sockets()
    try:
        results = compare(options.only, schedule, options.postgres, options.litellm_proxy)
    except BenchmarkError as error:
        sys.exit(f"failed. {error}")
    print(report.render(results, schedule))
    print(f"\n{setting['hardware']}. {setting['versions']}.")
    if "postgres" in results:
        print("The PostgreSQL figures leave out the database server's own CPU and memory.")
    if options.quick:
        print("This was a quick run: its figures are only a guide.")
    if options.json:
        options.json.write_text(report.as_json(results, schedule, setting))


if __name__ == "__main__":
    main()
