"""Whether two runs are scored on the same text."""

from dataclasses import dataclass


@dataclass
class EvalSet:
    """What a run is scored on."""

    tokenizer: str | None
    #: The fingerprints of its sources' tokens, and of their text.
    tokens: list[str]
    texts: list[str]
    limit_batches: float | None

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
