"""A conversation's branches, its stored messages, and searching them."""

from testbed.replies import Say
from tests.support.clients import assistant, call, result, system, user

ONE = "/context/conversations/talk"


def texts(blocks):
    return [stretch["text"] for block in blocks for field in block["fields"] for stretch in field["stretches"]]


def test_every_branch_is_named_and_can_be_read(start):
    rig = start()
    client = rig.client()
    opening = [system("Plan trips."), user("Where to?"), assistant("Understood.")]
    client.send(opening[:2])
    client.send([*opening, user("Rome?")])
    client.send([*opening, user("Oslo?")])
    client.send([*opening, user("Oslo?"), assistant("Too cold."), user("Bergen?")])
    client.send([system("Write titles."), user("A title, please.")])
    listed = rig.http.get(f"{ONE}/branches").json()
    assert [(one["name"], one["title"], one["messages"], one["requests"]) for one in listed["data"]] == [
        ("Newest branch", "Where to?", 6, [1, 4]),
        ("Other version of #3", "Rome?", 4, [2]),
        ("Other reply to #3", "", 4, [3]),
        ("Side request", "A title, please.", 2, [5]),
    ]
    assert listed["messages"] == 11

    pages = [rig.http.get(f"{ONE}/branches/{one['id']}/messages").json() for one in listed["data"]]
    assert [texts(row["blocks"]) for row in pages[1]["data"]] == [
        ["Where to?"],
        ["Understood."],
        ["Rome?"],
        ["Understood."],
    ]
    assert [texts(page["system_blocks"][0]) for page in pages] == [["Plan trips."]] * 3 + [["Write titles."]]
    assert rig.http.get(f"{ONE}/branches/newest/messages").json() == pages[0]
    assert {rig.http.get(f"{ONE}/branches/{wrong}/messages").status_code for wrong in ("00ff", "x")} == {404}


def test_a_search_finds_what_is_shown_and_each_result_has_its_call(start):
    rig = start()
    code = {"path": "a.py", "new": 'print("hi")\nexit()'}
    steps = [call("c1", "c2", arguments=code, name="edit"), result("c2", ""), result("c1", "Gru\u0308n.")]
    rig.client().send([system("Be a pirate."), user("Über ticket #4521."), *steps, user("See #1.")])

    for path in ("requests/1", "branches/newest/messages"):

        def found(path=path, **query):
            page = rig.http.get(f"{ONE}/{path}", params=query).json()
            return len(page["system_blocks"]), [row["index"] for row in page["data"]]

        assert found(q="#4521", or_index=4520) == found(q="über") == (0, [0])
        assert found(q="#4", or_index=3) == (0, [3, 0])
        assert found(q="PIRATE") == (1, [])
        assert found(q='print("hi")') == (0, [1])
        assert found(q="grün") == (0, [3])

        _, calls, empty, full = (row["blocks"] for row in rig.http.get(f"{ONE}/{path}").json()["data"][:4])
        assert texts(calls[:1]) == [code["new"], "a.py"]
        assert [(one["call_id"], one["call"], one["empty"]) for one in empty + full] == [
            ("c2", {"message": 1, "brief": 'edit "a.py"'}, True),
            ("c1", {"message": 1, "brief": 'edit "a.py"'}, False),
        ]


def test_the_list_is_searched_in_any_case_and_script(start, store_url):
    rig = start({"store": store_url})
    titles = {"de": 'Über #4521: print("hi")', "ru": "привет, МИР", "el": "ΟΔΟΣ και οδός", "tr": "İzmir"}
    for name, title in titles.items():
        rig.client(name).send([user(title)])
    searches = {
        "über": "de",
        "ÜBER #4521": "de",
        'print("HI")': "de",
        "Привет, мир": "ru",
        "οδος ΚΑΙ ΟΔΌΣ": "el",
        "İz": "tr",
    }
    for search, name in searches.items():
        assert [row["id"] for row in rig.http.get("/context/conversations", params={"q": search}).json()["data"]] == [
            name
        ]


def test_branches_that_start_alike_are_told_apart(start, provider):
    rig = start()
    client, trip = rig.client(), "Plan a long trip by train and by boat, " * 5
    opening = [user("Hello."), assistant("Understood.")]
    client.send(opening[:1])
    for ending in ("to Rome.", "to Oslo.", "to Oban."):
        client.send([*opening, user(trip + ending)])
    for reply in ("Gladly.", "Never."):
        provider.answer = lambda _, reply=reply: Say(reply)
        client.send([*opening, user(trip + "to Oban.")])
    assert [(one["name"], one["difference"]) for one in rig.http.get(f"{ONE}/branches").json()["data"]] == [
        ("Newest branch", ""),
        ("Other version of #3", "…and by boat, to Rome."),
        ("Other version of #3 (2)", "…and by boat, to Oslo."),
        ("Other reply to #3", "Understood."),
        ("Other reply to #3 (2)", "Gladly."),
    ]


def test_a_search_finds_words_however_they_stand_and_a_speakers_name(start):
    rig = start()
    rig.client().send([user("The gate has a code.") | {"name": "Priya"}, assistant("I don’t know the gate\ncode.")])
    searches = {"gate code": [1, 0], "code gate": [0, 1], "don't": [1], "priya gate": [0], "gate zebra": []}
    for path in ("requests/1", "branches/newest/messages"):
        pages = {q: rig.http.get(f"{ONE}/{path}", params={"q": q}).json()["data"] for q in searches}
        assert {q: [row["index"] for row in rows] for q, rows in pages.items()} == searches
        assert [row["name"] for row in pages["code gate"]] == ["Priya", ""]
