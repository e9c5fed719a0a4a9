import pytest

from tests.recall.test_search import recalled
from tests.support.clients import PATHS, assistant, call, prose, result, turns, user

DEFINITIONS = {
    "cart.py": ("merge_lines", "def merge_lines(first, second):"),
    "cart.go": ("MergeLines", "func (c *Cart) MergeLines(other Cart) error {"),
    "cart.ts": ("mergeLines", "export const mergeLines = async (a: Line): Promise<Line> => {"),
    "Cart.java": ("mergeLines", "    static List<Line> mergeLines(Line a,\n        Line b) throws Full {"),
    "cart.c": ("merge_lines", "    11→int merge_lines(int count)\n    12→{"),
    "hook.c": ("merge_lines", "void merge_lines(void (*done)(int)) {"),
    "Api.java": ("mergeLines", '    Cart mergeLines(@Named("id") int id) {'),
    "cart.rs": ("merge_lines", "pub fn merge_lines<T>(a: T) -> T {"),
    "limits.py": ("MERGE_LINES", "    12\tMERGE_LINES = 40"),
    "private.py": ("_river", "def _river(first):"),
    "plain.py": ("coalesce", "def coalesce(first):"),
    "cart_utils.py": ("coalesce", "def coalesce(first):"),
    "special.py": ("__call__", "def __call__(self):"),
}


def source(seed, *lines):
    """A file with each of the lines in a passage of its own."""
    return "\n".join(f"# {prose(seed + place, 150)}\n{line}" for place, line in enumerate([*lines, ""]))


def reading(files):
    history = [user("Read the code.")]
    for number, (name, text) in enumerate(files.items()):
        path = f"/opt/shop/src/{name}"
        history += [call(f"c{number}", arguments={"path": path}, name="read"), result(f"c{number}", text)]
    return [*history, assistant("Done."), *turns(30)]


@pytest.mark.parametrize("file", DEFINITIONS)
def test_a_definition_comes_before_its_uses_and_before_the_words_of_its_path(start, provider, file):
    name, definition = DEFINITIONS[file]
    uses = [f"print({name}(1), {name}(2), {name}(3));"] * 4
    others = {f"other{number}.py": source(number, "pass") for number in range(6)}
    history = reading({file: source(0, *uses[:2], definition, *uses[2:]), **others})
    start(recall={"max_tokens": 300}).client().send([*history, user(f"What does {name} in /opt/shop/src/{file} do?")])
    assert definition in recalled(provider)


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("file", ["first.py", "second.py"])
def test_of_two_definitions_the_one_in_the_named_file_comes_back(start, provider, protocol, file):
    names = ("first.py", "second.py")
    calls = [call(name, arguments={"path": name})["tool_calls"][0] for name in names]
    results = [result(name, source(0, f"def load_all():  # of {name[:3]}")) for name in names]
    history = [user("Read both."), call() | {"tool_calls": calls}, *results, assistant("Done."), *turns(30)]
    client = start(recall={"max_tokens": 300}).client(protocol=protocol)
    client.send([*history, user(f"Explain load_all in src/{file}")])
    assert f"# of {file[:3]}" in recalled(provider)


def test_a_file_that_is_asked_for_by_its_path_comes_back_with_its_start(start, provider):
    history = reading({f"part{n}.py": f"# opening {n * 1111}\n{source(n, 'pass', 'pass')}" for n in range(6)})
    start(recall={"max_tokens": 400}).client().send([*history, user("What was in /opt/shop/src/part3.py?")])
    assert 'TOOL (read "/opt/shop/src/part3.py"), excerpt, rest left out\n# opening 3333' in recalled(provider)


def test_a_body_that_goes_on_in_the_next_passage_comes_with_its_first_line(start, provider):
    body = "\n".join(f"    step{number}()" for number in range(70))
    history = reading({"cart.py": f"# {prose(0, 100)}\ndef pay_out():\n{body}\n{source(1, 'pass', 'pass')}"})
    start(recall={"max_tokens": 800}).client().send([*history, user("What does pay_out do?")])
    assert f"def pay_out():\n{body}" in recalled(provider)


def test_a_definition_that_the_model_wrote_in_a_call_is_found(start, provider):
    text = source(0, "pay_out(pay_out(1))", "\ndef pay_out():", "pay_out(pay_out(2))").replace("#", "#" + " word" * 100)
    history = [user("Write it."), call("c", arguments={"text": text}), result("c", "Saved."), assistant("Done.")]
    start(recall={"max_tokens": 500}).client().send([*history, *turns(30), user("What does pay_out do?")])
    assert "def pay_out():" in recalled(provider)


def test_a_name_that_is_also_a_common_word_is_found_among_its_many_uses(start, provider):
    history = reading({"old.py": source(0, "def river():"), "new.py": source(1, *["pass"] * 80)})
    start(recall={"max_tokens": 500}).client().send([*history, user("What does river() do?")])
    assert "def river():" in recalled(provider)


@pytest.mark.parametrize("other", ["users/test_views.py", "orders/views.py"])
def test_a_file_with_a_similar_path_is_not_taken_for_the_named_one(start, provider, other):
    wanted = source(0, "pass", "def load_all():  # wanted", "pass", "pass")
    similar = source(0, "pass", "def load_all():  # load_all, as load_all in views.py", "pass", "pass")
    history = reading({"users/views.py": wanted, other: similar})
    start(recall={"max_tokens": 300}).client().send([*history, user("Explain load_all in users/views.py")])
    assert "# wanted" in recalled(provider)


def test_a_call_in_a_condition_is_not_taken_for_a_definition(start, provider):
    uses = ["if isPaid(a) || isPaid(b) {", "for _, line := range isPaid(isPaid) {"]
    history = reading({"cart.go": source(0, *uses, "func isPaid(cart Cart) bool {", *uses)})
    start(recall={"max_tokens": 300}).client().send([*history, user("What does isPaid do?")])
    assert "func isPaid" in recalled(provider)
