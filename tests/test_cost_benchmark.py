from benchmarks.needs import Needs, task_of
from tests.support.clients import assistant, call, result, system, user


def test_a_message_inside_a_run_does_not_replace_the_task():
    history = [user("Hello."), assistant("Hi."), user("Fix it."), call("a"), result("a", "Read."), user("Hurry.")]
    assert task_of(history) == "Fix it."
    assert task_of([*history, assistant("Fixed."), user("Test it.")]) == "Test it."


def test_a_prompt_is_credited_only_with_what_it_holds():
    history = [user("Fix it."), call("a", arguments={"content": 'x = "1"\ny = 2'}), result("a", "Written.")]
    edit = call("b", arguments={"oldText": '"1"\ny'})
    needs = Needs()
    needs.check(history, history, edit)
    needs.check(history, [system("They said: Fix it."), user("Go on.")], edit)
    needs.check(history, history, call("c", arguments={"oldText": "never seen"}))
    assert (str(needs.tasks), str(needs.edits)) == ("2 of 3", "1 of 2")
