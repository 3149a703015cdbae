"""Whether two runs are scored on the same text."""

from dataclasses import dataclass
from typing import Self

from lilm_lightning.runs.facts import RunFacts

PER_TOKEN = ("loss", "perplexity", "answer_loss")
#: The metrics of a text, and not of answers to it.
OF_TEXT = (*PER_TOKEN, "bits_per_byte")


def is_per_token(metric: str) -> bool:
    """Whether a metric depends on the tokenizer, and so cannot rank runs with different ones."""
    return not metric.startswith("eval/") and metric.rpartition("/")[2] in PER_TOKEN


@dataclass
class EvalSet:
    """What a run is scored on."""

    tokenizer: str | None
    #: The fingerprints of its sources' tokens, and of their text.
    tokens: list[str]
    texts: list[str]
    limit_batches: float | None

    @classmethod
    def of(cls, facts: RunFacts, split: str, limit: float | None, source: str = "") -> Self:
        """The set of a split, or of one source in it. "answers" is "val" with every stage's."""
        splits = [split]
        if split == "answers" or (split == "val" and source):
            splits = ["val", "answers"]  # Later stages hold conversations out too.

        def pick(by_split: dict[str, dict[str, str]]) -> list[str]:
            found = {name: h for each in splits for name, h in by_split.get(each, {}).items()}
            return sorted(h for name, h in found.items() if source in ("", name))

        tokenizer = facts.tokenizer_fingerprint
        return cls(tokenizer, pick(facts.fingerprints), pick(facts.text_fingerprints), limit)

    def matches(self, other: "EvalSet") -> bool:
        # Only a float of 1 means all batches.
        limits = {repr(eval_set.limit_batches) for eval_set in (self, other)}
        is_whole = limits <= {"None", "1.0"}
        if self.tokenizer == other.tokenizer:
            return self.tokens == other.tokens and (is_whole or len(limits) == 1)
        if not (is_whole and len(self.texts) == len(other.texts) > 0):
            return False
        return all(map(_is_same_text, self.texts, other.texts))


def _is_same_text(one: str, other: str) -> bool:
    """For a large token file, format 1 has only the start of today's fingerprint."""
    return one.startswith(other) or other.startswith(one)
