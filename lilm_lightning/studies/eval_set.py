"""Whether two runs are scored on the same text."""

from dataclasses import dataclass


@dataclass
class EvalSet:
    """What a run is scored on."""

    tokenizer: str | None
    #: The fingerprints of its sources' tokens, and of their text.
    tokens: list[str]
    texts: list[str]
    limit_of_batches: float | None

    def is_like(self, other: "EvalSet") -> bool:
        # Only a float of 1 means all batches.
        limits = {repr(eval_set.limit_of_batches) for eval_set in (self, other)}
        is_whole = limits <= {"None", "1.0"}
        if self.tokenizer == other.tokenizer:
            return self.tokens == other.tokens and (is_whole or len(limits) == 1)
        return is_whole and bool(self.texts) and self.texts == other.texts
