"""Tenants, users, equal IDs, spaces, failures, edits, deletes, forgetting and restarts in any order, over two replicas.

Most messages have a tag of their own and the word "orchard", so recall always has something to find. A model of who
said what decides which tags a prompt, a look-up, a summariser's call or an export may hold.
"""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from context_proxy.history.exchange import TOOL_NAME
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import assistant, prose, turns, user

EXAMPLES = turns(14)  # the application's own opening, which is long enough to be folded
STOCK_REPLIES = ["Ok.", f"The orchard opens at nine. {prose(0, 25)}"]
OWN_ID, CLIENTS_ID = "x-conversation-id", "x-openwebui-chat-id"
picks, replies = st.integers(0, 99), st.sampled_from([None, *STOCK_REPLIES])


class Person(NamedTuple):
    tenant: str
    user: str | None
    number: int = 0  # tells apart people of whom the proxy is told nothing


@dataclass
class Stored:
    """What one of the proxy's conversations holds."""

    standing: set = field(default_factory=set)  # the tags of its newest branch
    said: set = field(default_factory=set)  # those of every branch
    withdrawn: set = field(default_factory=set)


@dataclass
class Chat:
    person: Person
    header: str | None
    given_id: str | None
    history: list
    is_group: bool = False
    space: str = ""
    stored: dict = field(default_factory=dict)  # by name; a chat with no ID may have had several
    writers: set = field(default_factory=set)
    restored: set = field(default_factory=set)  # its oldest tags, which the client has dropped
    has_resent: bool = False


def tags(value):
    return set(re.findall(r"#said\d+-", str(value)))


def test_nobody_gets_another_persons_text_or_deleted_text(start, provider, store_url):
    provider.window = None
    route = {"model": "openai/mock", "context_window": 1500, "recall": {"scope": "user", "tool": "always"}}
    others = [{**route, "name": "group", "shared_conversations": True}]
    replicas = [start({"store": store_url}, routes=others, **route) for _ in range(2)]
    numbers, seen = itertools.count(), Counter()

    def question():
        number = next(numbers)
        return user(f"#said{number}- {'What of my orchard?' if number % 3 else 'I prefer my orchard.'}")

    class Application(RuleBasedStateMachine):
        @initialize()
        def begin(self):
            tenants = [f"key-{next(numbers)}" for _ in range(2)]
            self.people = [Person(tenant, name) for tenant in tenants for name in ("ann", "bob")]
            self.people += [Person(tenants[0], None, number) for number in range(2)]
            self.chats = []
            for number in range(len(self.people)):
                self.open_a_chat(
                    number, header=None, opening=("hi", "examples")[number < 4 and number % 2], reply="Ok."
                )
            for number, header in ((0, OWN_ID), (1, OWN_ID), (4, OWN_ID), (2, CLIENTS_ID), (3, CLIENTS_ID)):
                self.open_a_chat(number, header, opening=("question", "title")[number % 2], reply=None)
            for chat in self.chats:  # so that every rule applies from the first step
                self.ask(chat, "Ok.")
            self.ask(self.chats[6], new=[user("Go on.")], looks_up=True)  # nothing is recalled for it unasked
            self.delete_the_first_turn(6)
            self.edit_the_first_message(9, keeps_later=False)
            self.delete_the_first_turn(-1)
            self.open_a_chat(0, OWN_ID, "question", None, space="work")
            for chat in self.chats[6], self.chats[-1]:
                self.ask(chat, new=[user(f"#said{next(numbers)}- I prefer my orchard.")])
            self.withdraw(0, statement=0, space="")
            self.open_a_chat(0, CLIENTS_ID, "question", None, space="work")
            self.forget(-1)

        def http(self, method, path, person, **options):
            headers = {"authorization": f"Bearer {person.tenant}"}
            return replicas[next(numbers) % 2].http.request(method, path, headers=headers, **options).raise_for_status()

        def about(self, method, chat, name, below="", **query):
            query |= {"shared": "true"} if chat.is_group else {"user": chat.person.user or ""}
            return self.http(method, f"/context/conversations/{name}{below}", chat.person, params=query)

        def memory_of(self, chat):
            if chat.is_group or not chat.person.user:
                return set()
            own = (other for other in self.chats if other.person == chat.person and not other.is_group)
            return {
                tag
                for other in own
                if other.space == chat.space
                for name, one in other.stored.items()
                for tag in one.standing - one.withdrawn
                if name != other.given_id or other is not chat
            }

        def post(self, chat, messages, answer, writer):
            """Checks all that the provider was sent."""
            provider.answer = answer
            provider.seen.clear()
            replica = replicas[next(numbers) % 2]
            client = replica.client(None, key=writer.tenant, model="group" if chat.is_group else "chat")
            client.headers |= {"x-user-id": writer.user} if writer.user else {}
            client.headers |= {chat.header: chat.given_id} if chat.header else {}
            client.headers |= {"x-context-space": chat.space} if chat.space else {}
            response = client.post(messages)
            replica.settle()
            own = tags(messages) | chat.restored
            assert tags([prompt.body for prompt in provider.chats]) <= own | self.memory_of(chat)
            assert tags([prompt.body for prompt in provider.summaries]) <= own | {self.reply_tag}
            for line in provider.last.lines:
                seen["looked up" if line.results else "remembered"] += bool(tags(line.text) - own)
            seen["profile"] += "What I have said in other conversations" in provider.last.text
            return response

        def ask(self, chat, reply=None, new=None, writer=None, looks_up=False):
            writer, self.reply_tag = writer or chat.person, f"#said{next(numbers)}-"
            reply = reply or f"{self.reply_tag} The orchard, yes. {prose(next(numbers), 25)}"
            calls = [Say(calls=[("c", TOOL_NAME, {"query": "orchard"})])] * looks_up
            chat.history += [question()] if new is None else new

            def answer(prompt):
                return calls.pop() if calls and prompt.body.get("tools") else Say(reply)

            response = self.post(chat, chat.history, answer, writer).raise_for_status()
            seen["restored"] += response.headers["x-context-restored"] != "0"
            name = response.headers["x-conversation-id"]
            chat.has_resent |= len(chat.history) > 2
            chat.history.append(assistant(reply))
            chat.writers.add(writer.user)
            stored = chat.stored.setdefault(name, Stored())
            stored.standing = tags(chat.history) | chat.restored
            stored.said |= stored.standing
            assert tags(self.about("GET", chat, name, "/export", branches="all").text) == stored.said
            if len(chat.history) > 2:  # a lone message may be a side request, until the next turn shows
                assert tags(chat.history) <= tags(self.about("GET", chat, name, "/export").text) <= stored.standing
            return name

        def pick(self, number, chats=None):
            chats = chats or self.chats
            return chats[number % len(chats)]

        def free_id(self, person, is_group):
            """Each person numbers their chats from 1. Those with no user share the numbers."""
            mine = (chat for chat in self.chats if chat.person.tenant == person.tenant and chat.is_group == is_group)
            taken = {chat.given_id for chat in mine if is_group or chat.person.user == person.user}
            return next(name for name in map(str, itertools.count(1)) if name not in taken)

        @rule(
            person=picks,
            header=st.sampled_from([None, OWN_ID, CLIENTS_ID]),
            opening=st.sampled_from(["hi", "examples", "question", "title", "group"]),
            reply=replies,
            space=st.sampled_from(["", "", "work"]),
        )
        def open_a_chat(self, person, header, opening, reply, space=""):
            person, is_group = self.pick(person, self.people), opening == "group" and header is not None
            given_id = self.free_id(person, is_group) if header else None
            chat = Chat(person, header, given_id, list(EXAMPLES) * (opening == "examples"), is_group, space)
            self.chats.append(chat)
            first = user("hi") if opening == "hi" else question()
            if opening == "title" and header:
                self.reply_tag = None
                title = user(f"### Task:\nGenerate a title.\n<chat_history>\n{first['content']}\n</chat_history>")
                self.post(chat, [title], lambda _: Say("A title."), person).raise_for_status()
                seen["titled"] += 1
            name = self.ask(chat, reply, [first], looks_up=opening == "question")
            assert self.about("GET", chat, name, "/export").json()["messages"][0] == chat.history[0]

        @precondition(lambda self: self.chats)
        @rule(chat=picks, reply=replies, looks_up=st.booleans())
        def go_on(self, chat, reply, looks_up):
            chat = self.pick(chat)
            names, is_its_own = set(chat.stored), bool(tags(chat.history[-2:]))
            assert self.ask(chat, reply, looks_up=looks_up) in names or not is_its_own

        @precondition(lambda self: self.chats)
        @rule(chat=picks, as_whom=picks)
        def fail(self, chat, as_whom):
            """Perhaps as somebody else, who sends the same ID."""
            chat, self.reply_tag = self.pick(chat), None
            writer = self.pick(as_whom, [one for one in self.people[:4] if one.tenant == chat.person.tenant])
            if chat.is_group or writer == chat.person:
                response = self.post(chat, [*chat.history, question()], lambda _: error(500, "Down."), writer)
            else:
                theirs = Chat(writer, chat.header, chat.given_id, [])
                response = self.post(
                    theirs, [user("hi"), assistant("No."), question()], lambda _: error(500, ""), writer
                )
            assert response.status_code == 500

        def with_two_turns(self):
            return [chat for chat in self.chats if len(chat.history) >= 4 and chat.has_resent]

        @precondition(lambda self: self.with_two_turns())
        @rule(chat=picks, reply=replies, is_edited=st.booleans())
        def regenerate(self, chat, reply, is_edited):
            chat = self.pick(chat, self.with_two_turns())
            *chat.history, last, _ = chat.history
            self.ask(chat, reply, None if is_edited else [last])

        @precondition(lambda self: self.with_two_turns())
        @rule(chat=picks, keeps_later=st.booleans())
        def edit_the_first_message(self, chat, keeps_later):
            chat = self.pick(chat, self.with_two_turns())
            chat.history, chat.restored = [question(), *chat.history[1:]] if keeps_later else [], set()
            self.ask(chat)
            seen["edited"] += 1

        @precondition(lambda self: self.with_two_turns())
        @rule(chat=picks)
        def delete_the_first_turn(self, chat):
            chat = self.pick(chat, self.with_two_turns())
            chat.restored |= tags(chat.history[:2]) if chat.header == OWN_ID else set()
            del chat.history[:2]
            self.ask(chat)

        def mark_withdrawn(self, person, space, gone):
            for chat in self.chats:
                for stored in chat.stored.values() if (chat.person, chat.space) == (person, space) else ():
                    stored.withdrawn |= gone & stored.standing

        @rule(person=st.integers(0, 3), statement=picks, space=st.sampled_from(["", "work"]))
        def withdraw(self, person, statement, space):
            person = self.people[person]
            address, query = f"/context/users/{person.user}/profile", {"space": space}
            rows = self.http("GET", address, person, params=query).json()["data"]
            assert tags(rows) <= self.memory_of(Chat(person, None, None, [], space=space))
            if rows:
                row = self.pick(statement, rows)
                self.http("DELETE", f"{address}/{row['id']}", person, params=query)
                self.mark_withdrawn(person, space, tags(row))
                seen["withdrawn"] += 1

        @precondition(lambda self: self.chats)
        @rule(chat=picks)
        def forget(self, chat):
            chat = self.pick(chat)
            if chat.person.user and chat.header and not chat.is_group:
                before = self.memory_of(chat)
                self.mark_withdrawn(chat.person, chat.space, before)
                self.ask(chat, "Done.", [user(f"Forget what I said about my orchard. #said{next(numbers)}-")])
                seen["forgotten"] += bool(before)

        def groups(self):
            return [chat for chat in self.chats if chat.is_group]

        @precondition(lambda self: self.groups())
        @rule(chat=picks, name=st.sampled_from(["ann", "bob"]))
        def let_another_user_write(self, chat, name):
            chat = self.pick(chat, self.groups())
            self.ask(chat, writer=chat.person._replace(user=name))

        @precondition(lambda self: self.chats)
        @rule(chat=picks)
        def delete(self, chat):
            chat = self.pick(chat)
            for name in chat.stored:
                self.about("DELETE", chat, name)
            self.chats = [other for other in self.chats if other is not chat]

        def written_by(self, person):
            return [chat for chat in self.chats if chat.person.tenant == person.tenant and person.user in chat.writers]

        @rule(person=st.integers(0, 3))
        def erase(self, person):
            person = self.people[person]
            self.http("DELETE", f"/context/users/{person.user}", person)
            erased = self.written_by(person)
            self.chats = [chat for chat in self.chats if not any(chat is one for one in erased)]
            listed = self.http("GET", "/context/conversations?limit=1000", person).json()["data"]
            left = [name for chat in self.chats if chat.person.tenant == person.tenant for name in chat.stored]
            assert sorted(row["id"] for row in listed) == sorted(left)

        @rule(person=st.integers(0, 3))
        def export(self, person):
            person = self.people[person]
            chats = self.written_by(person)
            export = self.http("GET", f"/context/users/{person.user}/export", person).json()
            own = (one.said for chat in chats if not chat.is_group for one in chat.stored.values())
            assert tags(export) == set().union(*own)
            assert set(export["shared"]) == {chat.given_id for chat in chats if chat.is_group}

        @precondition(lambda self: len(self.chats) % 3 == 0)
        @rule()
        def restart(self):
            replicas[0].restart()

    run_state_machine_as_test(
        Application, settings=settings(max_examples=4, stateful_step_count=40, phases=[Phase.generate])
    )
    assert all(
        seen[event]
        for event in ("looked up", "remembered", "restored", "edited", "titled", "profile", "withdrawn", "forgotten")
    ), seen
