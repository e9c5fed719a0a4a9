"""The Store port's contract, which SQLite and PostgreSQL both pass."""

import asyncio
from functools import partial, wraps
from time import monotonic
from unittest.mock import patch

import pytest
from msgspec.structs import astuple, replace

from context_proxy.errors import StoreError, UsageError
from context_proxy.history.conversation import (
    ClientStyle,
    Conversation,
    ConversationKey,
    ConversationState,
    RequestRecord,
    Spend,
    Summary,
    SystemPrompt,
)
from context_proxy.protocols import READERS
from context_proxy.store import make_store, opened, schema
from context_proxy.store.cache import ConversationCache
from context_proxy.store.conversations import (
    MOST_ANCHORS,
    Position,
    delete_conversation,
    expire,
    list_overviews,
    read_holders,
    read_requests,
)
from context_proxy.store.driver import Access, Query
from context_proxy.store.leases import LeaseId, read_limits, release_lease, take_lease, write_limit
from context_proxy.store.recall import Vector, add_vectors, read_vectors
from context_proxy.store.responses import ResponseRef, delete_refs, find_responses, read_response, split_response
from context_proxy.store.turns import (
    Commit,
    add_summary,
    read_changes,
    reserve,
    write_commit,
)
from context_proxy.store.users import User, Writer, add_writer, erase_user, is_erased, record_erasure
from context_proxy.text import jsonio
from tests.support.clients import assistant, user
from tests.support.database import query
from tests.support.paths import path_of

KEY = ConversationKey.of_user("ann", "talk", None)
ODD = "nul \0 half \ud83d é"


def with_store(test):
    """The test is a coroutine, and its one argument is an open store of each kind."""

    def run(store_url):
        async def on_open_store():
            async with opened(store_url) as store:
                await test(store)

        asyncio.run(on_open_store())

    run = wraps(test)(run)
    del run.__wrapped__
    return run


SYSTEM = SystemPrompt(b"[]")


def turn(before=ConversationState(), text=ODD, time=100.0, **more):  # noqa: B008
    question, reply = path_of([user(text), assistant("Yes.")])
    request = RequestRecord(
        id=f"r{before.requests}",
        time=time,
        route="chat",
        protocol="chat",
        action="none",
        compression=False,
        last_message=question.id,
        length=1,
        reply=reply.id,
        system_id=SYSTEM.id,
        budget=None,
        original_tokens=9,
        forwarded_tokens=7,
        cached_tokens=0,
        saved_dollars=0.5,
        checkpoint=b"\0",
    )
    after = before._replace(
        messages=before.messages + 2,
        requests=before.requests + 1,
        protocol="chat",
        head=reply.id,
        system_id=SYSTEM.id,
        client_style=ClientStyle.RESENDS,
    )
    return Commit(before, after, time, "Title", 2, [question, reply], SYSTEM, request, **more)


@with_store
async def test_a_commit_is_read_back_whole_and_only_what_is_new_is_read_again(store):
    assert await read_changes(store, KEY, Conversation()) is None
    first = turn()
    state = first.after._replace(uid=await write_commit(store, KEY, first))
    changes = await read_changes(store, KEY, Conversation())
    assert (changes.state, changes.requests, changes.system_prompt) == (state, [first.request], SYSTEM)
    assert list(map(astuple, changes.messages)) == list(map(astuple, first.messages))
    assert changes.messages[0].item() == user(ODD)
    assert await read_changes(store, KEY, Conversation(state)) is None
    await write_commit(store, KEY, turn(state, "More."))
    assert [node.item()["content"] for node in (await read_changes(store, KEY, Conversation(state))).messages] == [
        "More.",
        "Yes.",
    ]


@with_store
async def test_of_racing_commits_one_wins(store):
    uids = await asyncio.gather(*(write_commit(store, KEY, turn(text=str(number))) for number in range(6)))
    assert len(list(filter(None, uids))) == 1
    state = (await read_changes(store, KEY, Conversation())).state
    assert (
        len(
            list(filter(None, await asyncio.gather(*(write_commit(store, KEY, turn(state, str(n))) for n in range(6)))))
        )
        == 1
    )


@with_store
async def test_a_commit_that_fails_halfway_leaves_nothing_and_harms_no_other(store):
    broken = replace(turn(), response_refs=[ResponseRef("id", None, b"", None)])
    results = await asyncio.gather(
        write_commit(store, KEY, broken),
        write_commit(store, ConversationKey.of_user("bob", "talk", None), turn()),
        return_exceptions=True,
    )
    assert isinstance(results[0], StoreError)
    assert [overview.tenant for overview in await list_overviews(store, tenant=None, limit=9)] == ["bob"]
    assert await read_changes(store, KEY, Conversation()) is None


@with_store
async def test_a_summarys_cost_is_charged_to_the_next_request_once(store):
    await reserve(store, KEY, 1.0)
    assert await list_overviews(store, tenant=None, limit=9) == []
    state, summary = (await read_changes(store, KEY, Conversation())).state, Summary(0, 2, b"node", 1, 5, ODD)
    assert await add_summary(store, state.uid, summary, Spend(30, 4, 2.0), "chat")
    assert (await read_changes(store, KEY, Conversation(state))).summaries == [summary]
    await write_commit(store, KEY, first := turn(state))
    await write_commit(store, KEY, turn(first.after, "More."))
    assert [
        (r.summariser_input_tokens, r.saved_dollars) for r in await read_requests(store, state.uid, start=0, limit=9)
    ] == [(30, -1.5), (0, 0.5)]
    assert (await list_overviews(store, tenant="ann", name="talk", search="tITLE", limit=9))[0].saved_dollars == -1.0


@with_store
async def test_after_a_delete_a_copy_is_void_and_late_writes_do_nothing(store):
    state = turn().after._replace(uid=await write_commit(store, KEY, turn()))
    assert [await delete_conversation(store, KEY), await delete_conversation(store, KEY)] == [True, False]
    assert await write_commit(store, KEY, turn()) != state.uid
    assert (await read_changes(store, KEY, Conversation(state))).state.uid is None
    assert await write_commit(store, KEY, turn(state)) is None
    assert not await add_summary(store, state.uid, Summary(0, 1, b"n", 0, 1, "late"), Spend(), "chat")
    await add_vectors(store, state.uid, "model", [Vector(b"n", 0, b"v")])
    assert await read_vectors(store, state.uid, "model", [b"n"]) == []


@with_store
async def test_what_responses_echo_is_stored_once_and_each_comes_back_whole(store):
    tools = [{"name": ODD * 100}]
    sent = [{"id": f"r{n}", "instructions": f"Rule {n // 2}. " * 100, "tools": tools, "output": []} for n in range(4)]
    refs = [ResponseRef(one["id"], b"node", b"p", *split_response(one)) for one in sent]
    unsplit = ResponseRef("old", b"node", b"p", jsonio.dumps(sent[0]))  # as version 1 wrote it
    uid = await write_commit(store, KEY, first := turn(response_refs=[refs[0], unsplit, ResponseRef("item", b"node")]))
    await write_commit(store, KEY, turn(first.after._replace(uid=uid), "More.", response_refs=refs[1:]))
    found = [await read_response(store, uid, name) for name in ("r0", "r1", "r2", "r3", "old", "item")]
    assert found == [*map(jsonio.dumps, sent), unsplit.body, None]
    assert await read_response(store, uid + 1, "r0") is None
    assert all(len(ref.body) < 100 for ref in refs)
    rows = await store.run(lambda: (yield Query("SELECT 1 FROM cp_preambles")), Access.READ)
    assert len(rows) == 4  # the system prompt, two instructions and the tools


@with_store
async def test_anchors_refs_and_vectors_are_found_by_their_owner_alone(store):
    ref = ResponseRef("resp", b"node", b"p", b"{}")
    uid = await write_commit(store, KEY, first := turn(new_anchors=[b"old"], response_refs=[ref]))
    await write_commit(store, KEY, turn(first.after._replace(uid=uid), "More.", new_anchors=[b"new"]))
    many = [str(number).encode() for number in range(MOST_ANCHORS - 2)]
    state = (await read_changes(store, KEY, Conversation())).state
    holders = await read_holders(store, "ann", None, [*many, b"new", b"old"])
    assert holders == [(b"new", KEY, state), (b"old", KEY, state)]
    assert await read_holders(store, "bob", None, [b"new"]) == await read_holders(store, "ann", "cy", [b"new"]) == []
    (found,) = await find_responses(store, "ann", ["resp", "other"])
    assert (found.key, found.ref, found.size) == (KEY, ref._replace(body=None), 2)
    assert await find_responses(store, "bob", ["resp"]) == []
    await delete_refs(store, uid, ["resp"])
    assert await find_responses(store, "ann", ["resp"]) == []
    await add_vectors(store, uid, "model", [Vector(b"n", 0, b"\0v")] * 2)
    assert (await read_vectors(store, uid, "model", [b"n"]), await read_vectors(store, uid, "other", [b"n"])) == (
        [Vector(b"n", 0, b"\0v")],
        [],
    )


@with_store
async def test_paging_and_expiry_go_by_last_use(store):
    for name, time in (("a", 1.0), ("b", 2.0), ("c", 2.0)):
        await write_commit(store, ConversationKey.of_user("ann", name, None), turn(time=time))
    (latest,) = await list_overviews(store, tenant="ann", limit=1)
    rest = await list_overviews(store, tenant="ann", before=Position(latest.updated, latest.uid), limit=9)
    assert [overview.name for overview in (latest, *rest)] == ["c", "b", "a"]
    assert await expire(store, used_before=1.5, empty_before=9.0, limit=9) == [
        ConversationKey.of_user("ann", "a", None)
    ]


@with_store
async def test_leases_and_learned_limits_run_out(store):
    assert [await take_lease(store, LeaseId("job", holder), 60) for holder in ("one", "two", "one")] == [
        True,
        False,
        True,
    ]
    await release_lease(store, LeaseId("job", "two"))
    assert not await take_lease(store, LeaseId("job", "two"), 60)
    await take_lease(store, LeaseId("job", "one"), -1)
    assert await take_lease(store, LeaseId("job", "two"), 60)
    await write_limit(store, "model", "window", -4096, 60)
    await write_limit(store, "model", "stale", 1, -1)
    assert await read_limits(store, "model") == {"window": -4096}


def open_together(url, count):
    async def run():
        stores = [make_store(url) for _ in range(count)]
        try:
            await asyncio.gather(*(store.open() for store in stores))
            return await list_overviews(stores[0], tenant=None, limit=9)
        finally:
            await asyncio.gather(*(store.close() for store in stores))

    return asyncio.run(run())


def test_replicas_that_start_together_migrate_once_and_a_newer_format_is_refused(store_url, monkeypatch):
    assert open_together(store_url, 5) == []
    with monkeypatch.context() as later_release:
        later_release.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "ALTER TABLE cp_leases ADD COLUMN added TEXT"])
        assert open_together(store_url, 5) == []
    with pytest.raises(UsageError, match="Upgrade context-proxy"):
        open_together(store_url, 1)


def test_a_file_that_is_no_store_is_named_and_left_alone(tmp_path):
    (path := tmp_path / "notes.db").write_text("precious notes " * 100)
    with pytest.raises(UsageError, match=r"notes\.db: file is not a database"):
        open_together(f"sqlite:///{path}", 1)
    assert path.read_text() == "precious notes " * 100


def test_a_wrong_database_url_never_shows_its_password(postgres):
    with pytest.raises(UsageError, match="does not exist") as raised:
        open_together(postgres.replace("test@", "test:hunter2@") + "_missing", 1)
    assert "hunter2" not in str(raised.value)
    assert query(postgres, "SELECT 1") == [(1,)]


@with_store
async def test_a_writer_who_races_their_erasure_is_erased_or_refused(store):
    for number in range(30):
        writer = Writer(User(f"user-{number}"), arrived=monotonic() - 1)
        await asyncio.gather(
            add_writer(store, KEY, writer, 1.0, shares=False), erase_user(store, KEY.tenant, writer.user.id)
        )
        assert await list_overviews(store, tenant=None, limit=1, with_empty=True) == []


@with_store
async def test_an_erasure_is_told_from_requests_that_arrive_just_before_and_just_after_it(store):
    for _ in range(100):
        before = Writer(User("ann"), arrived=monotonic())
        await store.run(partial(record_erasure, KEY.tenant, "ann"), Access.WRITE, light=True)
        assert await is_erased(store, KEY.tenant, before)
        await erase_user(store, KEY.tenant, "ann")
        assert not await is_erased(store, KEY.tenant, Writer(User("ann"), arrived=monotonic()))


@with_store
async def test_a_conversation_that_is_erased_as_it_is_entered_or_summarised_does_not_come_back(store):
    cache = ConversationCache(store, 2**20, READERS)
    writer = Writer(User("ann"), monotonic())
    summarised = await (await cache.open(KEY)).for_writer(writer)

    async def add_writer_and_erase(*arguments, **options):
        uid = await add_writer(*arguments, **options)
        await erase_user(store, KEY.tenant, "ann")
        return uid

    with patch("context_proxy.store.users.add_writer", add_writer_and_erase):
        entered = await (await cache.open(KEY._replace(name="other"))).for_writer(writer)
    for conversation in (entered, summarised):
        await conversation.reserve()
    assert await list_overviews(store, tenant=None, limit=1, with_empty=True) == []
