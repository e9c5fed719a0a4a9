"""The command line. Each command is imported only when it runs, so that --help is instant."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from context_proxy import __version__
from context_proxy.errors import ProxyError, UsageError

_INTERRUPTED = 130  # the shell's exit status for Ctrl-C
_STORE_COMMANDS = ("conversations", "usage", "copy-store")


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        with _hangups_held() if options.command == "serve" else nullcontext():  # through the slow imports too
            _run(options)
        sys.stdout.flush()
    except (UsageError, ProxyError) as error:
        sys.exit(f"context-proxy: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes stdout again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(options: argparse.Namespace) -> None:
    module, function = options.command, "run"
    if options.command in _STORE_COMMANDS:
        module, function = "store_commands", options.command.replace("-", "_")
    getattr(importlib.import_module(f"context_proxy.cli.{module}"), function)(options)


@contextmanager
def _hangups_held() -> Iterator[None]:
    """Enter this before any thread starts. A SIGHUP then waits for `reload_on_hangup`."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="context-proxy",
        description="Keeps long LLM conversations inside the model's window, and recalls what it folded.",
    )
    parser.add_argument("--version", action="version", version=f"context-proxy {__version__}")
    parser.set_defaults(config=None)

    command = parser.add_subparsers(dest="command", required=True, metavar="COMMAND").add_parser
    _add_serve(command("serve", help="run the proxy"))
    _add_run(command("run", help="run one program, such as claude, codex or opencode, behind a proxy of its own"))
    _add_check(command("check", help="validate the settings and show each route as resolved"))
    _add_replay(command("replay", help="show what the proxy would do to a saved conversation, offline"))
    _add_evaluate(command("evaluate", help="compare a real model's answers through the proxy and without it"))
    _add_demo(command("demo", help="show a compressed conversation in the inspector, with no key or provider"))
    _add_conversations(command("conversations", help="work on the store"))
    _add_usage(command("usage", help="show tokens, cost and saving by day, tenant, route, user or arm"))
    _add_copy_store(command("copy-store", help="copy a store into another, such as SQLite into PostgreSQL"))
    return parser


def _add_serve(parser: argparse.ArgumentParser) -> None:
    _add_config(parser)
    parser.add_argument("--host", help="the address to listen on (default: server.host)")
    parser.add_argument("--port", type=_port, help="the port; 0 picks a free one (default: server.port)")
    parser.add_argument("--workers", type=_between(1, 256), default=1, metavar="N", help="processes (default: 1)")
    parser.add_argument(
        "--allow-unauthenticated",
        action="store_true",
        default=None,  # leaves it to the settings
        help="listen beyond loopback with no auth, although anyone who reaches the port can spend the provider keys",
    )


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--config FILE] [--max-tokens N] -- COMMAND [ARGUMENT ...]"
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a settings file (default: the program's own provider and key)"
    )
    parser.add_argument(
        "--max-tokens",
        type=_limit,
        metavar="N",
        help="the largest prompt; or auto, to fold when that saves money (the default); or window, to fold only there",
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")


def _add_check(parser: argparse.ArgumentParser) -> None:
    _add_config(parser)
    parser.add_argument(
        "--live",
        nargs="?",
        const="",
        metavar="ROUTE",
        help="send a few small requests to each route's provider, or only to this one's, and say what works",
    )


def _add_replay(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="messages, a coding agent's log, or a chat app's export")
    parser.add_argument("--id", help="replay only this conversation of the file (default: each of them)")
    parser.add_argument("--window", type=_tokens, metavar="N", help="fold only at this window (default: as auto does)")
    parser.add_argument("--model", help="whose prices to use (default: the log's own model, or gpt-4o-mini)")
    _add_json(parser)


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        nargs="?",
        help="LoCoMo, or JSON Lines of messages and questions (default: write questions on stored conversations)",
    )
    _add_config(parser)
    parser.add_argument("--route", required=True, help="the route whose model is asked")
    parser.add_argument("--sample", type=_between(1, 10**6), default=100, metavar="N", help="questions (default: 100)")
    parser.add_argument("--judge", metavar="ROUTE", help="a route whose model scores the answers (default: a rule)")
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep the replies there, so that a run can go on")
    parser.add_argument("--tenant", help="only this tenant's stored conversations (default: every tenant's)")
    parser.add_argument("--yes", action="store_true", help="do not ask before the money is spent")
    _add_json(parser)


def _add_demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=_port, help="the port (default: 8000, or a free one if it is taken)")
    parser.add_argument("--no-browser", action="store_true", help="only print the inspector's address")


def _add_conversations(parser: argparse.ArgumentParser) -> None:
    _add_config(parser)
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add_action(name: str, description: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=description, description=description)
        _add_config(action)
        action.add_argument("--tenant", help="a key's name in auth, or a tenant as `list` shows it")
        return action

    def add_id(action: argparse.ArgumentParser) -> None:
        action.add_argument("id")
        action.add_argument("--user", help="whose it is, where several users have the ID; '' for requests with none")
        action.add_argument("--shared", action="store_true", help="the group chat, and not a user's own, of this ID")

    listing = add_action("list", "list conversations, latest first")
    _add_json(listing)
    listing.add_argument("--search", default="", help="only those with this in their ID, route or first message")
    listing.add_argument("--user", default="", help="only those in which this end user has written")

    show = add_action("show", "show a conversation's totals and its latest requests")
    add_id(show)
    _add_json(show)

    export = add_action("export", "print a conversation as JSON")
    export.add_argument("--branches", choices=("newest", "all"), default="newest", help="all: with its ID and user too")
    add_id(export)

    importing = add_action("import", "store the conversations of a file")
    importing.add_argument("file", type=Path, help="an export, or any file that replay reads")
    importing.add_argument("--id", help="the conversation's ID (default: the one in the file, or the file's name)")
    importing.add_argument("--user", help="the end user whose conversations they are")

    delete = add_action("delete", "delete a conversation and all that was derived from it")
    add_id(delete)

    export_user = add_action("export-user", "print all that is stored of an end user as JSON")
    export_user.add_argument("user")

    erase = add_action("erase-user", "delete every conversation in which an end user has written")
    erase.add_argument("user")


def _add_usage(parser: argparse.ArgumentParser) -> None:
    _add_config(parser)
    parser.add_argument("--by", choices=("day", "tenant", "route", "user", "arm"), default="day", help="default: day")
    parser.add_argument("--from", dest="first", default="", metavar="DAY", help="like 2026-05-01 or 2026-05, in UTC")
    parser.add_argument("--to", dest="last", default="", metavar="DAY", help="the last day or month that is included")
    parser.add_argument("--tenant", help="only this tenant's (default: every tenant's)")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON in place of the table")
    formats.add_argument("--csv", action="store_true", help="print CSV, for a spreadsheet")


def _add_copy_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="like sqlite:///context-proxy.db")
    parser.add_argument("target", help="like postgresql://user@host/database")


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        default=argparse.SUPPRESS,  # or the default of `list` would undo `conversations --config FILE list`
        help="the settings file (default: ./proxy.yaml if there is one, else built-in defaults)",
    )


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _between(lowest: int, highest: int) -> Callable[[str], int]:
    """An argparse type for a whole number, which may be written as in the settings: 8192, 8k or 128,000."""

    def number(text: str) -> int:
        from context_proxy.settings.schema import amount  # pydantic is slow to import

        with suppress(ValueError):
            value = int(amount(text))
            if lowest <= value <= highest:
                return value
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from {lowest:,} to {highest:,}")

    return number


_port = _between(0, 65535)
_tokens = _between(64, 10**9)


def _limit(text: str) -> int | str:
    if text.lower() in ("auto", "window"):
        return text.lower()
    try:
        return _tokens(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, nor auto or window") from None
