"""A client for any of the three protocols. Tests write histories as chat messages, and it translates them."""

import json
import random

MARKER = "[SUMMARIZED CONTEXT]: "
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
_WORDS = "river stone cloud paper window garden yellow engine market winter bridge candle forest silver ladder orange"


def prose(seed, words=40):
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def call(*ids, arguments=None, name="look"):
    function = {"name": name, "arguments": json.dumps(arguments or {"at": "it"})}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": i, "type": "function", "function": function} for i in ids],
    }


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def turns(count, first=0, words=40):
    """Each message opens with a tag such as #u3-, which the mock summariser carries forward."""
    pairs = (
        (user(f"#u{n}- {prose(n, words)}"), assistant(f"#a{n}- {prose(-n, words)}"))
        for n in range(first, first + count)
    )
    return [message for pair in pairs for message in pair]


def body_for(protocol, messages, **extra):
    if protocol == "chat":
        return {"messages": messages, **extra}
    if protocol == "responses":
        limit = {"max_output_tokens": extra.pop("max_tokens")} if "max_tokens" in extra else {}
        return {"input": [item for message in messages for item in _items(message)], **limit, **extra}
    body = {"max_tokens": 200, "messages": [], **extra}
    for message in messages:
        if message["role"] == "system" and not body["messages"]:
            body["system"] = message["content"]
        elif message["role"] == "tool" and body["messages"] and "tool_result" in json.dumps(body["messages"][-1]):
            body["messages"][-1]["content"] += _blocks(message)["content"]
        else:
            body["messages"].append(_blocks(message))
    return body


def _items(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    calls = [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in message.get("tool_calls", [])]
    return [*([{"role": message["role"], "content": message["content"]}] if message["content"] else []), *calls]


def _blocks(message):
    if message["role"] == "tool":
        return user([{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}])
    uses = [
        {
            "type": "tool_use",
            "id": c["id"],
            "name": c["function"]["name"],
            "input": json.loads(c["function"]["arguments"]),
        }
        for c in message.get("tool_calls", [])
    ]
    return (
        assistant([*([{"type": "text", "text": message["content"]}] if message["content"] else []), *uses])
        if uses
        else message
    )


def events(response):
    lines = [line[6:] for line in response.content.split(b"\n") if line.startswith(b"data: {")]
    return [json.loads(line) for line in lines]


class Client:
    def __init__(self, http, name="talk", protocol="chat", key=None, history=None, **extra):
        self.http, self.protocol, self.extra = http, protocol, extra
        named = {"x-conversation-id": name, "authorization": key and f"Bearer {key}", "x-context-history": history}
        self.headers = {header: value for header, value in named.items() if value}
        self.messages = []

    def request(self, messages, **extra):
        body = {"model": "chat", **body_for(self.protocol, messages, **{**self.extra, **extra})}
        return {"method": "POST", "url": PATHS[self.protocol], "content": json.dumps(body), "headers": self.headers}

    def post(self, messages, **extra):
        return self.http.request(**self.request(messages, **extra))

    def send(self, messages, **extra):
        response = self.post(messages, **extra)
        assert response.status_code == 200, response.text
        return response

    def say(self, text, reply="Understood.", **extra):
        """One more turn of a client that resends everything. `reply` is what the provider is set to answer."""
        response = self.send([*self.messages, user(text)], **extra)
        self.messages += [user(text), assistant(reply)]
        return response
