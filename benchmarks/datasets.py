"""Public conversations with questions, read from the files that their authors publish."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from testbed.prompts import Object

KINDS = (
    *("information_extraction", "knowledge_update", "temporal_reasoning"),
    *("contradiction_resolution", "multi_session_reasoning"),
)
_LOCOMO_KINDS = {1: "multi-hop", 2: "temporal", 3: "open-domain", 4: "single-hop"}  # category 5 has no answer


class Question(NamedTuple):
    text: str
    evidence: list[int]  # message indexes
    kind: str
    answer: str = ""


class Chat(NamedTuple):
    name: str  # LoCoMo's `sample_id`, or the chat's place in a JSON Lines file, from "0"
    messages: list[Object]
    questions: list[Question]
    days: Sequence[int] = ()  # where each day's messages start, if the file says


def load(path: Path, kinds: Sequence[str] = KINDS) -> list[Chat]:
    """LoCoMo's JSON, or JSON Lines of {"messages": [...], "questions": [{"kind", "question", "evidence"}]}."""
    if path.suffix == ".jsonl":
        samples = [json.loads(line) for line in path.read_text().split("\n") if line.strip()]
        return [_long(str(number), sample, kinds) for number, sample in enumerate(samples)]
    return [_locomo(sample) for sample in json.loads(path.read_text())]


def _long(name: str, sample: Object, kinds: Sequence[str]) -> Chat:
    asked = [question for question in sample["questions"] if question["kind"] in kinds and question["evidence"]]
    questions = [Question(question["question"], question["evidence"], question["kind"]) for question in asked]
    return Chat(name, sample["messages"], questions)


def _locomo(sample: Object) -> Chat:
    conversation = sample["conversation"]
    messages: list[Object] = []
    places, days = {}, []
    for day in sorted(int(key[8:]) for key in conversation if re.fullmatch(r"session_\d+", key)):
        days.append(len(messages))
        for number, turn in enumerate(conversation[f"session_{day}"]):
            date = f"[{conversation[f'session_{day}_date_time']}] " if number == 0 else ""
            photo = f" [photo: {turn['blip_caption']}]" if turn.get("blip_caption") else ""
            role = "user" if turn["speaker"] == conversation["speaker_a"] else "assistant"
            places[turn["dia_id"]] = len(messages)
            messages.append({"role": role, "content": f"{date}{turn['speaker']}: {turn['text']}{photo}"})
    questions = [
        Question(
            qa["question"], [places[name] for name in qa["evidence"]], _LOCOMO_KINDS[qa["category"]], str(qa["answer"])
        )
        for qa in sample["qa"]
        if qa["category"] in _LOCOMO_KINDS and qa["evidence"] and all(name in places for name in qa["evidence"])
    ]
    return Chat(sample.get("sample_id", ""), messages, questions, days)
