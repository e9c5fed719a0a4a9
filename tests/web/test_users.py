import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from urllib.parse import quote

from context_proxy.cli.main import main
from context_proxy.engine.identity import user_named
from context_proxy.errors import StoreError
from context_proxy.history.conversation import ConversationKey
from context_proxy.memory.cache import Owner
from context_proxy.store.cache import CachedConversation
from context_proxy.store.conversations import list_overviews
from context_proxy.store.leases import take_lease
from context_proxy.store.users import add_writer
from testbed.process import eventually
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import assistant, turns, user
from tests.support.database import rows_of, run_script

LONG = [*turns(30), user("Go on.")]
GROUP = {"name": "group", "model": "openai/mock", "context_window": 2000, "shared_conversations": True}
KEY = {"authorization": "Bearer app"}


def of_user(rig, name, key="app"):
    listed = rig.http.get("/context/conversations", params={"user": name}, headers={"authorization": f"Bearer {key}"})
    return {row["id"]: (row["user"], row["shared"]) for row in listed.raise_for_status().json()["data"]}


def erase(rig, name, key="app"):
    erased = rig.http.delete(f"/context/users/{quote(name, safe='')}", headers={"authorization": f"Bearer {key}"})
    return erased.raise_for_status().json()["conversations"]


def stored(rig):
    return sorted(row.name for row in rig.run(list_overviews(rig.store, tenant=None, limit=100, with_empty=True)))


def test_the_first_source_that_a_request_has_names_its_user(start):
    rig = start()
    headers = {"x-user-id": "one", "x-openwebui-user-id": "two"}
    fields = {"safety_identifier": "three", "user": 4, "metadata": {"user_id": "five"}}
    for expected in ("one", "two", "three", "4", "five"):
        client = rig.client(expected, key="app", **fields)
        client.headers |= headers
        client.say("Hi.")
        assert of_user(rig, expected) == {expected: (expected, False)}
        sources = headers or fields
        del sources[next(iter(sources))]
    assert of_user(rig, "on") == of_user(rig, "ONE") == {}


def test_claude_code_is_one_user_however_it_was_started(start):
    rig, device = start(), "1c" * 32
    about = {"device_id": device, "account_uuid": "", "session_id": "s1", "cc_entrypoint": "sdk-cli"}
    spellings = [json.dumps(about | changes, separators=(",", ":")) for changes in ({}, {"cc_entrypoint": "cli"})]
    for user_id in (*spellings, f"user_{device}_account__session_s1"):
        rig.client("s1", key="app", metadata={"user_id": user_id}).say("Hi.")
    assert stored(rig) == ["s1"]
    assert of_user(rig, device) == {"s1": (device, False)}


def test_any_id_is_listed_exported_and_erased_as_it_was_sent(start, store_url):
    names = ["a/b ü?", "a/export", "two\nlines", "two\nlines\n", "nul\0", "x" * 300, user_named("x" * 300).id]
    rig = start({"store": store_url})
    for number, name in enumerate(names):
        rig.client(f"talk-{number}", key="app", user=name).say("Hi.")
    for number, name in enumerate(names):
        assert of_user(rig, name) == {f"talk-{number}": (name, False)}
        export = rig.http.get(f"/context/users/{quote(name, safe='')}/export", headers=KEY).json()
        assert [(one["id"], one["user"]) for one in export["conversations"]] == [(f"talk-{number}", name)]
        assert erase(rig, name) == 1


def test_a_user_that_is_not_text_goes_by_its_id_or_its_json(start):
    rig = start()
    given = [7.0, 1.5, {"id": "ann", "role": "admin"}, {"b": 1, "a": 2}, ["x"], 0, True, False, None, {}, ""]
    for number, value in enumerate(given):
        rig.client(f"{number:02}", user=value).say("Hi.")
    latin = rig.client("latin")
    latin.headers["x-user-id"] = "josé".encode("latin-1")
    latin.say("Hi.")
    users = [row["user"] for row in sorted(rig.conversations(), key=lambda row: row["id"])]
    assert users == ["7", "1.5", "ann", '{"a":2,"b":1}', '["x"]', "0", *[None] * 5, "josé"]


def test_erasing_takes_shared_and_failed_conversations_and_nobody_elses(start, provider, store_url):
    rig = start({"store": store_url}, routes=[GROUP])
    for name, key, who in (("own", "app", "ann"), ("bobs", "app", "bob"), ("foreign", "web", "ann")):
        rig.client(name, key=key, user=who).say("Hi.")
    for who in ("bob", "ann"):
        rig.client("shared", key="app", user=who, model="group").say("Hi.")
    provider.answer = lambda _: error(500, "Down.")
    assert rig.client("failed", key="app", user="ann").post(LONG).status_code == 500
    assert of_user(rig, "ann") == {"own": ("ann", False), "shared": ("bob", True)}
    assert rig.http.delete("/context/users/ann").json()["error"]["code"] == "ambiguous_user"
    assert (erase(rig, "ann"), erase(rig, "ann"), stored(rig)) == (3, 0, ["bobs", "foreign"])


def test_a_first_request_that_is_running_on_another_replica_stores_nothing(start, provider, store_url):
    one, two = start({"store": store_url}), start({"store": store_url})
    arrived, erased = Event(), Event()

    def once_erased(_):
        arrived.set()
        erased.wait(20)
        return Say("Understood.")

    provider.answer = once_erased
    with ThreadPoolExecutor() as pool:
        running = pool.submit(one.client(key="app", user="ann").send, LONG)
        eventually(arrived.is_set)
        assert erase(two, "ann") == 1
        erased.set()
        running.result()
    one.settle()
    assert stored(two) == []
    one.client(key="app", user="ann", history="append").send([user("Again.")])
    assert provider.last.body["messages"] == [user("Again.")]


def test_the_command_line_imports_lists_and_erases_by_user(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        main(["conversations", *arguments])
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat.json").write_text(json.dumps({"messages": turns(1)}))
    run("import", "chat.json", "--user", "ann")
    run("import", "chat.json", "--id", "nobodys")
    assert [row["id"] for row in json.loads(run("list", "--user", "ann", "--json"))] == ["chat"]
    assert "erased: 1" in run("erase-user", "ann")
    assert [(row["id"], row["user"]) for row in json.loads(run("list", "--json"))] == [("nobodys", None)]


def test_no_file_of_a_sqlite_store_holds_an_erased_users_text(start, tmp_path):
    def is_on_disk():
        return any(b"zeppelin" in path.read_bytes() for path in tmp_path.glob("store.db*"))

    rig = start()
    rig.client(key="app", user="ann").send([user("My zeppelin is red."), *LONG[1:]])
    rig.settle()
    assert is_on_disk()
    erase(rig, "ann")
    assert not is_on_disk()


def uploading(rig, request, meanwhile):
    """Send a request whose body is held back until `meanwhile` has run."""
    content = request.pop("content").encode()

    def body():
        yield content[:5]
        rig.http.get("/healthz")  # by its answer, the proxy has the request's headers
        meanwhile()
        yield content[5:]

    return rig.http.request(**request, content=body())


def test_a_request_that_was_being_read_during_the_erasure_is_answered_and_not_stored(start, store_url):
    one, two = start({"store": store_url}), start({"store": store_url})

    def post(name, meanwhile, key="app"):
        request = one.client(name, key=key, user="ann", history="full").request(LONG)
        uploading(one, request, meanwhile).raise_for_status()
        one.settle()

    post(None, lambda: erase(two, "ann"))
    post("first", lambda: two.http.delete("/context/users/ann").raise_for_status())  # the admin names no tenant
    assert stored(two) == []

    def erase_and_begin_again():
        erase(two, "ann")
        one.client("again", key="app", user="ann").say("Afresh.")

    post("again", erase_and_begin_again)
    assert rows_of(store_url, "SELECT messages, summaries FROM cp_conversations") == [(2, 0)]
    post("foreign", lambda: erase(two, "ann"), key="web")
    assert stored(two) == ["foreign"]

    run_script(store_url, "UPDATE cp_erasures SET erased = erased - 86500")
    one.run(one.engine.retention.sweep())
    assert rows_of(store_url, "SELECT * FROM cp_erasures") == []


def test_a_turn_that_waited_for_an_earlier_one_is_not_stored_after_the_erasure(start, provider, store_url, monkeypatch):
    asked, refused, erased = Event(), Event(), Event()

    async def noting_refusals(*arguments):
        return await take_lease(*arguments) or refused.set()

    monkeypatch.setattr("context_proxy.store.leases.take_lease", noting_refusals)
    one, two = start({"store": store_url}), start({"store": store_url})
    provider.answer = lambda _: asked.set() or (erased.wait(20) and Say("Understood."))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(one.client(key="app", user="ann", history="append").send, [user("One.")])
        assert asked.wait(20)
        second = pool.submit(two.client(key="app", user="ann", history="append").send, [user("Two.")])
        assert refused.wait(20)
        erase(one, "ann")
        erased.set()
        first.result(), second.result()
    assert stored(one) == []


def test_a_writer_is_entered_once_even_if_the_store_was_down_when_their_turn_began(start, store_url, monkeypatch):
    entered = []

    async def failing_once(store, key, writer, time, shares):
        entered.append(writer.user.id)
        if len(entered) == 1:
            raise StoreError("it is down")
        return await add_writer(store, key, writer, time, shares=shares)

    monkeypatch.setattr("context_proxy.store.users.add_writer", failing_once)
    monkeypatch.setattr("context_proxy.store.users.is_erased", None)  # a warm turn asks nothing either
    rig = start({"store": store_url}, history="full")
    for who in ("ann", "ann", "bob", "bob", "ann"):
        rig.client(key="app", user=who).say("Hi.")
        assert list(of_user(rig, who)) == ["talk"]
    assert entered == ["ann", "ann", "bob"]


def test_an_idle_replica_lets_go_of_what_another_has_deleted(start, store_url, monkeypatch):
    monkeypatch.setattr("context_proxy.store.retention.WATCH_SECONDS", 0.02)
    idle, busy = start({"store": store_url}, recall={"tool": "always"}), start({"store": store_url})
    held = {}
    gc.disable()  # an idle process collects no cycles
    try:
        for name in ("ann", "bob", "cy"):
            idle.client(name, key="app", user=name).send([*LONG[:-1], user("Which river?")])
            key = ConversationKey.of_user(idle.conversations()[0]["tenant"], name, name)
            held[name] = weakref.ref(idle.engine.cache.peek(key))
        idle.settle()
        erase(busy, "ann")
        eventually(lambda: held["ann"]() is None, 5)
        busy.http.delete("/context/conversations/cy", headers=KEY).raise_for_status()
        eventually(lambda: held["cy"]() is None, 5)
    finally:
        gc.enable()
    assert held["bob"]().snapshot.branch


def test_deleted_text_leaves_a_users_memory_though_they_never_come_back(start, store_url, monkeypatch):
    monkeypatch.setattr("context_proxy.store.retention.WATCH_SECONDS", 0.02)
    idle, busy = start({"store": store_url}, recall={"scope": "user"}), start({"store": store_url})
    names = {f"diary-{number}" for number in range(12)}  # enough to be read as a cold user's are
    for name in names:
        busy.client(name, key="app", user="ann").say("The zeppelin is red.")
    gc.disable()
    try:
        memory = idle.run(idle.engine.memories.open(Owner(idle.conversations()[0]["tenant"], "ann"), but=0))
        busy.http.delete("/context/conversations/diary-3", headers=KEY).raise_for_status()
        eventually(lambda: {past.name for past in memory.pasts.values()} == names - {"diary-3"}, 5)
        erase(busy, "ann")
        eventually(lambda: not memory.pasts, 5)
        assert not [one for one in gc.get_objects() if type(one) is CachedConversation and one.key.name in names]
    finally:
        gc.enable()


def test_what_is_written_through_the_conversations_api_belongs_to_its_user(start, store_url):
    rig = start({"store": store_url})

    def request(path, who, **body):
        headers = KEY | ({"x-openwebui-user-id": who} if who else {})
        return {"method": "POST", "url": f"/v1/conversations{path}", "content": json.dumps(body), "headers": headers}

    def post(path, who, **body):
        return rig.http.request(**request(path, who, **body)).raise_for_status().json().get("id")

    empty, filled = post("", "ann"), post("", "ann", items=[user("Mine.")])
    added, labelled, bobs = post("", None), post("", None), post("", "bob")
    post(f"/{added}/items", "ann", items=[user("Mine too."), assistant("Yes.")])
    post(f"/{labelled}", "ann", metadata={"topic": "mine"})
    export = rig.http.get("/context/users/ann/export", headers=KEY).json()
    assert {one["id"]: len(one["messages"]) for one in export["conversations"]} == {filled: 1, added: 2}
    assert of_user(rig, "ann")[empty] == of_user(rig, "ann")[labelled] == ("ann", False)
    assert rig.http.request(**request(f"/{bobs}/items", "ann", items=[user("Not mine.")])).status_code == 404

    nobodys = post("", None)
    for path in ("", f"/{nobodys}/items"):
        late = uploading(rig, request(path, "ann", items=[user("Late.")]), lambda: erase(rig, "ann"))
        assert (late.status_code, late.json()["error"]["code"]) == (409, "user_erased")
    assert rows_of(store_url, "SELECT name, messages FROM cp_conversations ORDER BY uid") == [(bobs, 0), (nobodys, 0)]
