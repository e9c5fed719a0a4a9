"""Turns, edits, retries, restarts and summariser faults in any order, against a list of messages as the model."""

import itertools
import re

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from testbed.provider import error, note_tags
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, call, prose, result, turns, user

FAULTS = [note_tags, note_tags, lambda _: error(500, "boom"), lambda _: Say(""), lambda _: Say("I cannot do that.")]


def tags(text):
    return set(re.findall(r"#[a-z]+\d+-", text))


def test_the_promises_hold_whatever_happens(start, provider, monkeypatch):
    monkeypatch.setattr("context_proxy.concurrency.tasks.FIRST_PAUSE", 0)
    provider.window = 1000
    rig, numbers, actions = start(context_window=1000), itertools.count(1000), set()

    class Conversation(RuleBasedStateMachine):
        @initialize(opening=st.integers(2, 12))
        def begin(self, opening):
            provider.summarise = note_tags
            self.name, self.history = f"talk-{next(numbers)}", turns(opening, first=next(numbers) * 100)
            self.ask(self.fresh(20))

        def fresh(self, words):
            return [user(f"#q{next(numbers)}- {prose(next(numbers), words)}")]

        def ask(self, new, skip=0, mode=None, stream=False):
            reply = f"#r{next(numbers)}- Right."
            provider.answer = lambda _: Say(reply)
            self.history += new
            response = rig.client(self.name, history=mode).send(self.history[skip:], stream=stream)
            said, prompt = tags(str(self.history)), provider.last
            actions.add(response.headers["x-context-action"])
            assert not prompt.refused
            assert tags(prompt.text) <= said
            assert prompt.text.count(MARKER) <= 1
            assert "boom" not in prompt.text
            assert next(m for m in reversed(self.history) if m["role"] == "user")["content"] in prompt.text
            if response.headers["x-context-action"] != "degraded":
                assert said <= tags(prompt.text) | tags("".join(seen.text for seen in provider.summaries))
            self.history.append(assistant(reply))
            assert rig.export(self.name) == self.history

        @rule(words=st.sampled_from([5, 80, 400]), stream=st.booleans())
        def resend(self, words, stream):
            self.ask(self.fresh(words), stream=stream)

        @rule()
        def append(self):
            self.ask(self.fresh(80), skip=len(self.history), mode="append")

        @rule()
        def drop_the_oldest(self):
            self.ask(self.fresh(80), skip=len(self.history) - 2)

        @rule(words=st.sampled_from([10, 2000]))
        def use_a_tool(self, words):
            name = f"c{next(numbers)}"
            self.ask([*self.fresh(10), call(name), result(name, f"#t{next(numbers)}- {prose(1, words)}")])

        @rule(place=st.integers(0, 100), keep_later=st.booleans())
        def edit(self, place, keep_later):
            questions = [index for index, message in enumerate(self.history) if message["role"] == "user"][1:]
            index = questions[place % len(questions)]
            later = [*self.history[index + 1 :], *self.fresh(10)] if keep_later else []
            self.history = self.history[:index]
            self.ask([*self.fresh(30), *later])

        @rule()
        def regenerate(self):
            self.history.pop()
            self.ask([])

        @rule()
        def fail_and_retry(self):
            new, provider.answer = self.fresh(80), lambda _: error(500, "down")
            assert rig.client(self.name).post([*self.history, *new]).status_code == 500
            self.ask(new)

        @rule(fault=st.sampled_from(FAULTS))
        def change_the_summariser(self, fault):
            provider.summarise = fault

        @precondition(lambda self: len(self.history) % 3 == 0)
        @rule()
        def restart(self):
            rig.restart()

    run_state_machine_as_test(Conversation, settings=settings(max_examples=25, stateful_step_count=20))
    assert actions == {"none", "compressed", "degraded"}
