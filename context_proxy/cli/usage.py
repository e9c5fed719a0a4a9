"""context-proxy usage"""

import asyncio
import csv
import json
import re
import sys
from argparse import Namespace

from context_proxy.archive.conversations import usage_report
from context_proxy.cli import tables
from context_proxy.limits import check_name
from context_proxy.providers.routes import load_settings
from context_proxy.store import check_exists, opened
from context_proxy.text.jsonio import Object

# What a spreadsheet would not leave as it is: a formula, or digits that lose something as a number. Where the list
# separator is a semicolon, a cell can also begin after one, or after a line break.
_FORMULA = re.compile(r"(?:\A|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@＝＋－＠])|\A(?=[\t\r\n])")
_ALTERED_NUMBER = re.compile(r"0\d+|\d{12,}|\d+[eE]\d+|\d+\.\d*0")


def run(options: Namespace) -> None:
    report = asyncio.run(_read(options))
    if options.json:
        print(json.dumps(report, indent=2))
    elif options.csv:
        _print_csv(report)
    else:
        _print_table(report)


async def _read(options: Namespace) -> Object:
    url = load_settings(options.config).store
    check_exists(url, advice="Run this where the proxy runs, or pass --config.")
    tenant = check_name("tenant", options.tenant) if options.tenant else None
    async with opened(url) as store:
        return await usage_report(store, tenant, by=options.by, first=options.first, last=options.last)


def _print_csv(report: Object) -> None:
    names = ["key", *(["tenant"] if report["by"] == "user" else []), *report["total"]]
    writer = csv.writer(sys.stdout)
    writer.writerow(names)
    writer.writerows([_cell(row[name]) for name in names] for row in report["data"])


def _cell(value: object) -> object:
    """Clients choose the names of users and routes. An apostrophe keeps a spreadsheet from acting on one."""
    if isinstance(value, float):
        return f"{value:.6f}"
    if not isinstance(value, str):
        return value
    return f"'{value}" if _ALTERED_NUMBER.fullmatch(value) else _FORMULA.sub("'", value)


def _print_table(report: Object) -> None:
    if not report["data"]:
        print("No requests.")
        return
    labels = {"key": report["by"].capitalize()} | ({"tenant": "Tenant"} if report["by"] == "user" else {})
    rows = [
        [
            *(_printable(row.get(name, "")) for name in labels),
            *(row[name] for name in ("requests", "original_tokens", "forwarded_tokens")),
            *(tables.dollars(row[name]) for name in ("cost_without_proxy_usd", "cost_usd", "saved_usd")),
        ]
        for row in [*report["data"], {"key": "Total", **report["total"]}]
    ]
    headings = [*labels.values(), "Requests", "Original", "Forwarded", "Without the proxy", "Cost", "Saved"]
    tables.show(headings, rows, left=len(labels))
    total = report["total"]
    if total["estimated_requests"]:
        print(f"Estimated, since the provider gave no count: {total['estimated_requests']:,} of the requests.")
    if total["unpriced_requests"]:
        print(f"Left out of the cost, since no price is known: {total['unpriced_requests']:,} of the requests.")


def _printable(text: str) -> str:
    """A user's ID may hold a terminal's control characters."""
    return text if text.isprintable() else ascii(text)
