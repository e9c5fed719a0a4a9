"""A branch that repeats the messages of another stores them as runs, and reads them back as they were."""

import asyncio
import random

import pytest
from msgspec.structs import astuple

from context_proxy.engine.commit import Addition
from context_proxy.history.conversation import ConversationKey, SystemPrompt
from context_proxy.protocols import READERS
from context_proxy.store import copy as transfer
from context_proxy.store import opened
from context_proxy.store.cache import ConversationCache
from context_proxy.store.driver import Access, Query
from tests.support.clients import assistant, body_for, call, prose, result, turns, user
from tests.support.paths import reader_for

KEY = ConversationKey.of_user("ann", "talk", None)


def cache_of(store):
    return ConversationCache(store, 2**26, READERS)


async def commit(cache, protocol, messages):
    reader, body = reader_for(protocol), body_for(protocol, messages)
    path = reader.extended((), body.get("messages") or body["input"])
    addition = Addition(reader, path, SystemPrompt(), time=1.0, found_by_content=False, route="")
    assert await (await cache.open(KEY)).commit(addition.update_for)
    return path


def changed_at_random(chance, histories, number):
    history = list(chance.choice([histories[-1], histories[-1], chance.choice(histories)]))
    for _ in range(chance.randrange(3)):
        at, new = chance.randrange(len(history)), user(f"version {number} {chance.random()}")
        edit = chance.choice(["replace", "replace", "insert", "delete", "truncate"])
        if edit == "truncate":
            del history[at + 1 :]
        else:
            history[at : at + (edit != "insert")] = [] if edit == "delete" and len(history) > 1 else [new]
    step = [call(f"c{number}"), result(f"c{number}", prose(number, 5))]
    return history + chance.choice([[], step, [user("Go on."), assistant("Done.")], turns(1, number, words=5)])


@pytest.mark.parametrize(("seed", "protocol"), list(enumerate(["chat", "messages", "responses"])))
def test_every_branch_is_read_back_as_committed_under_random_rewrites(store_url, tmp_path, seed, protocol):
    async def run():
        chance, histories, paths = random.Random(seed), [turns(8, words=5)], []
        async with opened(store_url) as store, opened(f"sqlite:///{tmp_path}/copy.db") as copy:
            replicas = [cache_of(store), cache_of(store)]
            for number in range(60):
                histories.append(changed_at_random(chance, histories, number))
                paths.append(await commit(chance.choice(replicas), protocol, histories[-1]))
                for cache in replicas:
                    branch = (await cache.open(KEY)).snapshot.branch
                    assert list(map(astuple, branch)) == list(map(astuple, paths[-1]))
            assert [outcome async for _, outcome in transfer.copy(store, copy)] == [transfer.Outcome.COPIED]

            for cache in [*replicas, cache_of(store), cache_of(copy)]:
                snapshot = (await cache.open(KEY)).snapshot
                for path in paths:
                    assert list(map(astuple, snapshot.path_to(path[-1].id))) == list(map(astuple, path))
                    assert [snapshot.messages.get(message.id).payload for message in path] == [
                        message.payload for message in path
                    ]
            assert snapshot.state.messages < len({message.id for path in paths for message in path}) / 2

    asyncio.run(run())


@pytest.mark.parametrize("protocol", ["chat", "messages", "responses"])
def test_the_store_and_the_snapshot_grow_in_step_with_the_text(start, protocol):
    rig = start(context_window=100_000)
    rig.provider.window = None
    client, history, sizes = rig.client(protocol=protocol), [], []

    def stored_bytes():
        [(size,)] = yield Query("SELECT sum(length(payload) + 50) FROM cp_messages")
        return size

    for number in range(60):
        history.append(user(prose(number, 60)))
        sent = [user(f"It is {number} o'clock."), *history[1:]]
        client.send(sent)
        history.append(assistant("Understood."))
        snapshot = rig.run(
            rig.engine.cache.open(ConversationKey.of_user(rig.conversations()[0]["tenant"], "talk", None))
        ).snapshot
        sizes.append((rig.run(rig.store.run(stored_bytes, Access.READ)), snapshot.memory_bytes))
    assert all(late < 2.2 * early for early, late in zip(sizes[29], sizes[59], strict=True))

    rig.restart()
    explained = rig.http.get("/context/conversations/talk/requests/60?limit=200").json()
    assert [row["text"] for row in explained["data"]] == [message["content"] for message in sent]
