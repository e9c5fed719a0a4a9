"""Tenants, users, shared openings, edits, deletes and restarts in any order, over two replicas.

Every message has a tag of its own and the word "orchard", so recall always has something to find. A model of who said
what decides which tags a prompt, a look-up or an export may hold.
"""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from context_proxy.recall import tool
from testbed.replies import Say
from tests.support.clients import assistant, prose, turns, user

EXAMPLES = turns(14)  # the application's own opening, which is long enough to be folded
picks = st.integers(0, 99)


class Person(NamedTuple):
    tenant: str
    user: str | None


@dataclass
class Chat:
    person: Person
    given_id: str | None
    history: list
    name: str = ""  # as the proxy has it
    writers: set = field(default_factory=set)
    said: set = field(default_factory=set)  # the tags of every branch


def tags(value):
    return set(re.findall(r"#said\d+-", str(value)))


def test_nobody_gets_another_persons_text_or_erased_text(start, provider, store_url):
    provider.window = None
    route = {"context_window": 1500, "recall": {"scope": "user", "tool": "always"}}
    replicas = [start({"store": store_url}, **route) for _ in range(2)]
    numbers, seen = itertools.count(), Counter()

    class Application(RuleBasedStateMachine):
        @initialize()
        def begin(self):
            tenants = [f"key-{next(numbers)}" for _ in range(2)]
            # The last two are different people, of whom the proxy is told nothing.
            self.people = [Person(tenant, name) for tenant in tenants for name in ("ann", "bob")]
            self.people += [Person(tenants[0], None)] * 2
            self.chats = []
            for number in range(len(self.people)):
                self.open_a_chat(number, has_id=False, has_examples=number % 2 == 0 or number > 3)
            self.open_a_chat(0, has_id=True, has_examples=False)  # so that every run has a memory to look into

        def http(self, method, path, person, **options):
            headers = {"authorization": f"Bearer {person.tenant}"}
            return replicas[next(numbers) % 2].http.request(method, path, headers=headers, **options).raise_for_status()

        def memory_of(self, person):
            own = (chat for chat in self.chats if chat.person == person and chat.writers == {person.user})
            return tags([chat.history for chat in own]) if person.user else set()

        def ask(self, chat, writer=None, looks_up=False):
            writer = writer or chat.person
            reply = f"#said{next(numbers)}- The orchard, yes. {prose(next(numbers), 25)}"
            calls = [Say(calls=[("c", tool.NAME, {"query": "orchard"})])] * looks_up
            provider.answer = lambda prompt: calls.pop() if calls and prompt.body.get("tools") else Say(reply)
            chat.history.append(user(f"#said{next(numbers)}- What of my orchard?"))
            chat.writers.add(writer.user)
            allowed = tags(chat.history) | (self.memory_of(writer) if len(chat.writers) == 1 else set())

            provider.seen.clear()
            replica = replicas[next(numbers) % 2]
            client = replica.client(chat.given_id, key=writer.tenant, history="full")
            client.headers |= {"x-user-id": writer.user} if writer.user else {}
            chat.name = client.send(chat.history).headers["x-conversation-id"]
            replica.settle()
            assert tags([prompt.body for prompt in provider.chats]) <= allowed
            assert tags([prompt.body for prompt in provider.summaries]) <= tags(chat.history) | tags(reply)
            for line in provider.last.lines:
                seen["looked up" if line.results else "remembered"] += bool(tags(line.text) - tags(chat.history))

            chat.history.append(assistant(reply))
            chat.said |= tags(chat.history)
            export = self.http("GET", f"/context/conversations/{chat.name}/export?branches=all", writer)
            assert tags(export.text) == chat.said

        def pick(self, number, chats=None):
            chats = chats or self.chats
            return chats[number % len(chats)]

        def named(self):
            return [chat for chat in self.chats if chat.given_id]

        @rule(person=picks, has_id=st.booleans(), has_examples=st.booleans())
        def open_a_chat(self, person, has_id, has_examples):
            given_id = f"chat-{next(numbers)}" if has_id else None
            self.chats.append(Chat(self.pick(person, self.people), given_id, list(EXAMPLES) * has_examples))
            self.ask(self.chats[-1], looks_up=not has_examples)

        @precondition(lambda self: self.chats)
        @rule(chat=picks, looks_up=st.booleans())
        def go_on(self, chat, looks_up):
            self.ask(self.pick(chat), looks_up=looks_up)

        @precondition(lambda self: self.named())
        @rule(chat=picks)
        def edit_the_last_question(self, chat):
            chat = self.pick(chat, self.named())
            del chat.history[-2:]
            self.ask(chat)

        @precondition(lambda self: any(chat.person.user for chat in self.named()))
        @rule(chat=picks)
        def let_another_user_write(self, chat):
            chat = self.pick(chat, [chat for chat in self.named() if chat.person.user])
            self.ask(chat, writer=chat.person._replace(user={"ann": "bob", "bob": "ann"}[chat.person.user]))

        @precondition(lambda self: self.chats)
        @rule(chat=picks)
        def delete(self, chat):
            chat = self.pick(chat)
            self.http("DELETE", f"/context/conversations/{chat.name}", chat.person)
            self.chats = [other for other in self.chats if other is not chat]

        def written_by(self, person):
            return [chat for chat in self.chats if chat.person.tenant == person.tenant and person.user in chat.writers]

        @rule(person=st.integers(0, 3))
        def erase(self, person):
            person = self.people[person]
            self.http("DELETE", f"/context/users/{person.user}", person)
            erased = {chat.name for chat in self.written_by(person)}
            self.chats = [chat for chat in self.chats if chat.name not in erased]
            listed = self.http("GET", "/context/conversations?limit=1000", person).json()["data"]
            assert {row["id"] for row in listed} == {
                chat.name for chat in self.chats if chat.person.tenant == person.tenant
            }

        @rule(person=st.integers(0, 3))
        def export(self, person):
            person = self.people[person]
            chats = self.written_by(person)
            if chats:
                export = self.http("GET", f"/context/users/{person.user}/export", person).json()
                assert tags(export) == set().union(*(chat.said for chat in chats if len(chat.writers) == 1))
                assert set(export["shared"]) == {chat.name for chat in chats if len(chat.writers) > 1}

        @precondition(lambda self: len(self.chats) % 3 == 0)
        @rule()
        def restart(self):
            replicas[0].restart()

    run_state_machine_as_test(
        Application, settings=settings(max_examples=4, stateful_step_count=25, phases=[Phase.generate])
    )
    assert seen["looked up"] and seen["remembered"]
