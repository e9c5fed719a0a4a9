"""What the checks say to a model."""

from context_proxy.text.jsonio import Object

GREETING: list[Object] = [{"role": "user", "content": "Say hello, in one short sentence."}]

TOOL_QUESTION: list[Object] = [{"role": "user", "content": "Use the tool to find the opening time of the library."}]
TOOL_RESULT = "The library opens at 9."
TOOLS: list[Object] = [
    {
        "type": "function",
        "function": {
            "name": "opening_time",
            "description": "The time at which a place opens.",
            "parameters": {"type": "object", "properties": {"place": {"type": "string"}}, "required": ["place"]},
        },
    }
]

# The long chat is folded at this size, whatever the model's window. It is about twice as long.
FOLD_TOKENS = 1000
TOWN = "Ballymore"  # only in the system prompt
CODE = "4817"  # only in a message that is folded
MASCOT = "Pimlico"  # only in the summary message, which repeats a folded system message whatever the summariser writes
MASCOT_QUESTION = "What is the market's mascot called?"

_STALLS = (
    *("bread", "cheese", "honey", "pottery", "candle", "flower", "book", "wool", "soap", "apple", "basket", "toy"),
    *("coffee", "pie", "jam", "seed", "hat", "print", "juice", "nut", "tea", "kite", "lamp", "spice"),
)


def long_chat(question: str = "What is the code for the side gate, and which town are we in?") -> list[Object]:
    messages = [
        {"role": "system", "content": f"You help to plan a market in the town of {TOWN}. Answer briefly."},
        {"role": "user", "content": f"The side gate opens with the code {CODE}."},
        {"role": "assistant", "content": "I have noted that."},
        {"role": "system", "content": f"The market's mascot is called {MASCOT}."},
    ]
    for number, stall in enumerate(_STALLS, start=1):
        asked = (
            f"The people with the {stall} stall want place {number}, two tables and a roof. "
            f"They arrive at {6 + number % 4} and would like some help with unloading. Can we do that?"
        )
        answered = (
            f"Yes. I have given place {number} to the {stall} stall, with two tables and a roof, "
            "and a volunteer will meet them when they arrive."
        )
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return [*messages, {"role": "user", "content": question}]
