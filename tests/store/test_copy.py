"""`copy-store`, run again after either store has deleted something."""

import pytest

from context_proxy.cli.main import main
from tests.support.clients import user
from tests.support.database import back_up


@pytest.fixture
def stores(start, store_url, capsys):
    old, new = start(), start({"store": store_url}, recall={"scope": "user"})

    def copy():
        try:
            main(["copy-store", old.settings.store, store_url])
        except SystemExit:
            return f"failed. {capsys.readouterr().out}"
        return capsys.readouterr().out

    return old, new, copy


def listed(rig):
    return sorted((row["id"], row["user"], row["messages"]) for row in rig.conversations())


def test_it_removes_only_what_it_copied_and_the_target_has_not_changed(stores):
    old, new, copy = stores
    for name, who in (("1", "ann"), ("2", "ann"), ("1", "bob")):
        old.client(name, user=who).send([user("Hi.")])
    assert "3 copied" in copy()
    for name in ("2", "3"):
        new.client(name, user="ann").send([user("Here too.")])
    old.http.delete("/context/users/ann").raise_for_status()
    again = copy()
    assert again.startswith("failed.") and "1 removed" in again and "target: 2 of the tenant" in again
    assert listed(new) == [("1", "bob", 2), ("2", "ann", 4), ("3", "ann", 2)]


def test_a_conversation_that_was_begun_again_takes_its_old_copys_place(stores):
    old, new, copy = stores
    old.client().send([user("Before.")])
    copy()
    old.http.delete("/context/conversations/talk").raise_for_status()
    old.client().send([user("After.")])
    assert "1 copied, 0 already there, 1 removed" in copy()
    assert new.export()[0] == user("After.")


def test_it_does_not_bring_back_what_the_target_has_erased(stores):
    old, new, copy = stores
    old.client(user="ann").send([user("Hi.")])
    copy()
    new.http.delete("/context/users/ann").raise_for_status()
    assert "1 left out" in copy() and listed(new) == []


def test_it_does_not_bring_back_a_statement_that_was_withdrawn_in_the_target(stores):
    old, new, copy = stores
    client, profile = old.client(user="ann"), "/context/users/ann/profile"
    client.say("I am allergic to peanuts.")
    copy()
    (row,) = new.http.get(profile).json()["data"]
    new.http.delete(f"{profile}/{row['id']}").raise_for_status()
    client.say("Thanks.")
    copy()
    new.restart()
    assert listed(new) == [("talk", "ann", 4)] and new.http.get(profile).json()["data"] == []


def test_a_source_that_is_an_older_backup_removes_nothing(stores):
    old, new, copy = stores
    copy()
    restore = back_up(old.settings.store)
    old.client().send([user("Hi.")])
    copy()
    restore()
    assert "removed" not in copy() and listed(new) == [("talk", None, 2)]


def test_items_that_the_target_has_changed_are_a_conflict(stores):
    old, new, copy = stores
    name = old.http.post("/v1/conversations", json={"items": [user("My PIN is 7431.")]}).json()["id"]
    copy()
    old.client(None, "responses").send([user("Go on.")], conversation=name)
    items = f"/v1/conversations/{name}/items"
    new.http.delete(f"{items}/{new.http.get(items).json()['first_id']}").raise_for_status()
    assert "1 in conflict" in copy() and "7431" not in new.http.get(items).text
