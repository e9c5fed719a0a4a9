"""The command line. Each command is imported only when it runs, so that --help is instant."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from context_proxy import __version__
from context_proxy.errors import ProxyError, UsageError


def _between(lowest: int, highest: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        from context_proxy.settings.schema import amount

        try:
            if lowest <= (value := int(amount(text))) <= highest:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from {lowest:,} to {highest:,}")

    return number


def _parser() -> argparse.ArgumentParser:
    description = "Keeps long LLM conversations inside the model's window, and recalls what it folded."
    parser = argparse.ArgumentParser(prog="context-proxy", description=description)
    parser.add_argument("--version", action="version", version=f"context-proxy {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    config = argparse.ArgumentParser(add_help=False)
    config_help = "the settings file (default: ./proxy.yaml if there is one, else built-in defaults)"
    config.add_argument("--config", type=Path, metavar="FILE", default=argparse.SUPPRESS, help=config_help)
    parser.set_defaults(config=None)

    serve = commands.add_parser("serve", parents=[config], help="run the proxy")
    serve.add_argument("--host", help="the address to listen on (default: server.host)")
    serve.add_argument("--port", type=_between(0, 65535), help="the port; 0 picks a free one (default: server.port)")
    serve.add_argument("--workers", type=_between(1, 256), default=1, metavar="N", help="processes (default: 1)")
    risk = "listen beyond loopback with no auth, although anyone who reaches the port can spend the provider keys"
    serve.add_argument("--allow-unauthenticated", action="store_true", default=None, help=risk)

    commands.add_parser("check", parents=[config], help="validate the settings and show each route as resolved")

    replay = commands.add_parser("replay", help="show what the proxy would do to a saved conversation, offline")
    replay.add_argument("file", type=Path, help="JSON or JSON Lines of messages")
    replay.add_argument("--window", type=_between(64, 10**9), required=True, metavar="N", help="the window, in tokens")
    replay.add_argument("--model", default="gpt-4o-mini", help="whose prices to use (default: gpt-4o-mini)")
    replay.add_argument("--json", action="store_true", help="print JSON in place of the table")

    demo = commands.add_parser("demo", help="show a compressed conversation in the inspector, with no key or provider")
    demo.add_argument("--port", type=_between(0, 65535), help="the port (default: 8000, or a free one if it is taken)")
    demo.add_argument("--no-browser", action="store_true", help="only print the inspector's address")

    _add_conversations(commands.add_parser("conversations", parents=[config], help="work on the store"), config)

    copy = commands.add_parser("copy-store", help="copy a store into another, such as SQLite into PostgreSQL")
    copy.add_argument("source", help="like sqlite:///context-proxy.db")
    copy.add_argument("target", help="like postgresql://user@host/database")
    return parser


def _add_conversations(parser: argparse.ArgumentParser, config: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    helps = {
        "list": "list conversations, latest first",
        "show": "show a conversation's totals and its latest requests",
        "export": "print a conversation's newest branch as JSON",
        "import": "store the conversations of a file",
        "delete": "delete a conversation and all that was derived from it",
    }
    for name, text in helps.items():
        action = actions.add_parser(name, parents=[config], help=text, description=text)
        action.add_argument("--tenant", help="a key's name in auth, or a tenant as `list` shows it")
        if name in ("show", "export", "delete"):
            action.add_argument("id")
        if name in ("list", "show"):
            action.add_argument("--json", action="store_true", help="print JSON in place of the table")
        if name == "list":
            action.add_argument("--search", default="", help="only those with this in their ID, route or first message")
        if name == "import":
            action.add_argument("file", type=Path, help="an export, or any file that replay reads")
            action.add_argument("--id", help="the conversation's ID (default: the file's name)")


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        importlib.import_module(f"context_proxy.cli.{options.command.replace('-', '_')}").run(options)
        sys.stdout.flush()
    except (UsageError, ProxyError) as error:
        sys.exit(f"context-proxy: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
