"""Writes a dump of each kind of store, and beside it what this code answers for that store.

Run `python -m tests.formats.record VERSION` once for each format version, with the code that was released. A released
dump is never made again.
"""

import json
import re
import sqlite3
import subprocess
import sys
import tempfile
import zlib
from contextlib import closing
from pathlib import Path

from testbed.provider import Provider
from testbed.replies import Say
from tests.support.clients import assistant, call, prose, result, system, turns, user
from tests.support.database import Cluster
from tests.support.programs import require
from tests.support.rig import Rig

FOLDER = Path(__file__).parent
ROUTE = {
    "routes": [{"name": "embedder"}],
    "context_window": 1000,
    "compression": {"max_tokens": 500},
    "summary": {"max_tokens": 80},
    "recall": {"embedding_route": "embedder", "max_tokens": 110},
}


def prepare(provider):
    """A summary names the first and last tag that it was shown, and is long enough for a few to need merging."""

    def summarise(seen):
        tags = re.findall(r"#[a-z0-9]+", seen.text) or ["nothing"]
        return Say(f"Notes from {tags[0]} to {tags[-1]}: {prose(tags[0], 16)}.")

    def embed(text):
        return [float("puppy" in text or "dog" in text), 0.3, zlib.crc32(text.encode()) % 10 / 100]

    provider.summarise = summarise
    provider.embed = lambda texts: list(map(embed, texts))


def converse(rig):
    """Returns the paths worth recording, besides those that every conversation has."""

    def send(client, messages, **extra):
        response = client.send(messages, **extra)
        rig.settle()
        return response

    def filler(count, first):
        return turns(count, first, words=24)

    ok = assistant("Understood.")

    # Recall by words and by meaning, a passage of a long message, a carried system message, and an edited branch.
    essay = f"{prose(1, 260)}.\n\nThe zeppelin departs at dawn."
    chat = [system("Be brief."), user("Our puppy is Biscuit."), assistant("Sweet."), system("Answer in English.")]
    chat += [user("Tell me a story."), assistant(essay), *filler(4, 0), user("When does the zeppelin go?")]
    send(rig.client("chat"), chat)
    chat += [ok, *filler(4, 10)]
    send(rig.client("chat"), [*chat, user("Name of my dog?")])
    send(rig.client("chat"), [*chat, user("What is my dog called?")])

    # Shortened tool results, and an opener that is pinned once its turn's first steps are folded.
    steps = [m for n in range(7) for m in (call(f"c{n}"), result(f"c{n}", f"#r{n}- {prose(n, 30 if n < 6 else 400)}"))]
    for length in (4, 14):
        send(rig.client("agent"), [user("Mend the bridge."), *steps[:length]])

    send(rig.client(None), [user("nul \0 half \ud83d é"), ok, *filler(8, 100), user("Next.")])

    thought = assistant(
        [{"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}, {"type": "text", "text": "So."}]
    )
    blocks = [system("Be kind."), user("Look."), call("t"), result("t", "The locker code is 90417."), thought]
    send(rig.client("blocks", "messages"), [*blocks, *filler(8, 200), user("What is the locker code?")])

    chained = rig.client("chained", "responses")
    first = send(chained, [*filler(8, 300), user("Next.")], instructions="Be exact.").json()["id"]
    second = send(chained, [user("Go on.")], previous_response_id=first).json()["id"]
    return [
        f"/v1/responses/{second}",
        "/context/conversations/chat/requests/1",
        "/context/conversations/chat/requests/2?forwarded=true",
    ]


def converse_as_people(rig):
    """As version 2 let them: an ID was one conversation, whoever sent it."""
    for name, who in (("anns", "ann"), ("nobodys", None), ("shared", "ann"), ("shared", "bob")):
        rig.client(name, user=who).send([user(f"I am {who}, in {name}.")])
    for who in ("ann", None):
        client = rig.client(None, user=who)
        for text in (f"I am {who}, with no ID.", "Yes or no?"):
            client.say(text)

    # An edit makes a run of the later messages. One of them has a field that was no part of an ID.
    failure = user([{"type": "tool_result", "tool_use_id": "t", "content": "No such file.", "is_error": True}])
    for opening in ("Look.", "Look again."):
        rig.client("failure", "messages").send([user(opening), call("t"), failure, *turns(12, words=24), user("Next.")])
        rig.settle()

    ann = {"x-user-id": "ann"}
    managed = rig.http.post("/v1/conversations", json={"items": [user("One."), user("Two.")]}, headers=ann).json()["id"]
    response = rig.client(None, "responses", user="ann").send([user("Three.")], conversation=managed).json()["id"]
    whole = [f"/context/conversations/{row['id']}/export?branches=all" for row in rig.conversations()]
    return [f"/v1/conversations/{managed}/items", f"/v1/responses/{response}", "/context/users/ann/export", *whole]


def answers_of(rig, paths):
    paths = ["/context/conversations", *paths]
    for row in rig.conversations():
        one = f"/context/conversations/{row['id']}"
        paths += [f"{one}/export", f"{one}/requests", f"{one}/requests/{row['requests']}"]
    return {path: rig.http.get(path).raise_for_status().json() for path in paths}


def check_coverage(answers):
    """A change to the planner can leave these conversations without what they are here to show."""
    explained = [answer for answer in answers.values() if "fates" in answer]
    assert any(summary["depth"] for answer in explained for summary in answer["summaries"]), "no merged summary"
    reasons = " ".join(message["reason"] for answer in explained for message in answer["data"])
    for words in ("It was put back", "Passages of it", "too bulky", "It is pinned", "keeps its force"):
        assert words in reasons, words


def dump_sqlite(url):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        return [*database.iterdump(), f"PRAGMA user_version = {version};"]


def dump_postgres(url):
    """Without comments, session settings and psql's own commands, so that any client can load it on any server."""
    program = require("pg_dump", "/usr/lib/postgresql/*/bin/pg_dump")
    dump = subprocess.check_output([program, "--inserts", "--no-owner", "--no-privileges", url], text=True)
    skipped = ("--", "\\", "SET ", "SELECT pg_catalog.set_config")
    return [line for line in dump.splitlines() if line and not line.startswith(skipped)]


def record(name, converse, url, dump, folder):
    with Provider() as provider:
        prepare(provider)
        rig = Rig(provider, folder, {"store": url}, **ROUTE)
        paths = converse(rig)
        rig.restart()
        answers = answers_of(rig, paths)
        rig.stop()
    if converse is not converse_as_people:
        check_coverage(answers)
    lines = [f"{json.dumps(path)}:{json.dumps(answer, separators=(',', ':'))}" for path, answer in answers.items()]
    with (FOLDER / f"{name}.sql").open("x") as file:
        file.write("\n".join(dump(url)) + "\n")
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
        for kind, talk in (("rich", converse), ("people", converse_as_people)):
            name = f"{sys.argv[1]}-{kind}"
            record(f"{name}.sqlite", talk, f"sqlite:///{scratch}/{kind}.db", dump_sqlite, Path(scratch))
            record(f"{name}.postgres", talk, cluster.new_database(), dump_postgres, Path(scratch))
