"""Public conversations with questions, read from the files that their authors publish."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from testbed.prompts import Object

KINDS = (
    *("information_extraction", "knowledge_update", "temporal_reasoning"),
    *("contradiction_resolution", "multi_session_reasoning"),
)


class Question(NamedTuple):
    text: str
    evidence: list[int]  # message indexes
    answer: str = ""


class Chat(NamedTuple):
    messages: list[Object]
    questions: list[Question]


def load(path: Path) -> list[Chat]:
    """LoCoMo's JSON, or JSON Lines of {"messages": [...], "questions": [{"kind", "question", "evidence"}]}."""
    if path.suffix == ".jsonl":
        return [_long(json.loads(line)) for line in path.read_text().split("\n") if line.strip()]
    return [_locomo(sample) for sample in json.loads(path.read_text())]


def _long(sample: Object) -> Chat:
    asked = [question for question in sample["questions"] if question["kind"] in KINDS and question["evidence"]]
    return Chat(sample["messages"], [Question(question["question"], question["evidence"]) for question in asked])


def _locomo(sample: Object) -> Chat:
    conversation = sample["conversation"]
    messages: list[Object] = []
    places = {}
    for day in sorted(int(key[8:]) for key in conversation if re.fullmatch(r"session_\d+", key)):
        for number, turn in enumerate(conversation[f"session_{day}"]):
            date = f"[{conversation[f'session_{day}_date_time']}] " if number == 0 else ""
            photo = f" [photo: {turn['blip_caption']}]" if turn.get("blip_caption") else ""
            role = "user" if turn["speaker"] == conversation["speaker_a"] else "assistant"
            places[turn["dia_id"]] = len(messages)
            messages.append({"role": role, "content": f"{date}{turn['speaker']}: {turn['text']}{photo}"})
    questions = [
        Question(qa["question"], [places[name] for name in qa["evidence"]], str(qa["answer"]))
        for qa in sample["qa"]
        if qa["category"] != 5 and qa["evidence"] and all(name in places for name in qa["evidence"])
    ]
    return Chat(messages, questions)
