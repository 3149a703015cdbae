"""The scorers that `evaluate.answers` knows by name.

A scorer is `def score(answer: str, record: dict) -> float`. Higher is better, unless the function
has the attribute `higher_is_better = False`.
"""

import json

from lilm_lightning.data.read.messages import Message
from lilm_lightning.objectives.rewards import Record


def exact_match(answer: str, record: Record) -> float:
    """Give 1 for the row's own answer, apart from the white space around it."""
    return float(answer.strip() == record.expected.strip())


def json_match(answer: str, record: Record) -> float:
    """Give 1 for the row's own JSON and tool calls, whatever their spacing and order of keys."""
    return float(_meaning(record.parse(answer)) == _meaning(record.parse(record.expected)))


def _meaning(message: Message) -> list[str]:
    calls = [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
    return [_canonical(text) for text in (message["content"], *calls)]


def _canonical(text: str) -> str:
    """Write JSON in one way, in which 1.0 is 1 but true is not. Other text stays as it is."""
    try:
        return json.dumps(json.loads(text, parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return text.strip()


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value
