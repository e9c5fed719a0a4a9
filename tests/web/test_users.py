import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from urllib.parse import quote

import pytest

from context_proxy.cli.main import main
from testbed.process import eventually
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import turns, user

LONG = [*turns(30), user("Go on.")]


def of_user(rig, name, key="app"):
    listed = rig.http.get("/context/conversations", params={"user": name}, headers={"authorization": f"Bearer {key}"})
    return {row["id"]: (row["user"], row["shared"]) for row in listed.raise_for_status().json()["data"]}


def erase(rig, name, key="app"):
    erased = rig.http.delete(f"/context/users/{quote(name, safe='')}", headers={"authorization": f"Bearer {key}"})
    return erased.raise_for_status().json()["conversations"]


def stored(rig):
    return sorted(row.name for row in rig.run(rig.store.overviews(tenant=None, limit=100, with_empty=True)))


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


@pytest.mark.parametrize("name", ["a/b ü?", "tab\there", "x" * 300])
def test_any_id_can_be_listed_and_erased(start, name):
    rig = start()
    rig.client("own", key="app", user=name).say("Hi.")
    rig.client("other", key="app", user=name + "2").say("Hi.")
    assert (list(of_user(rig, name)), erase(rig, name), stored(rig)) == (["own"], 1, ["other"])


def test_erasing_takes_shared_and_failed_conversations_and_nobody_elses(start, provider, store_url):
    rig = start({"store": store_url})
    for name, key, who in (("own", "app", "ann"), ("bobs", "app", "bob"), ("foreign", "web", "ann")):
        rig.client(name, key=key, user=who).say("Hi.")
    for who in ("bob", "ann"):
        rig.client("shared", key="app", user=who).say("Hi.")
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
