"""Bringing up to date the facts from which a stored run is recognised and resumed."""

from dataclasses import replace
from typing import Any

from lilm_lightning.runs.facts import RunFacts

_NOT_IN_FORMAT_1 = ("code", "data.tokenizer", "data.val.text", "data.test.text")


def upgrade_facts(settings: dict[str, Any], facts: RunFacts) -> tuple[RunFacts, tuple[str, ...]]:
    """Give the facts in today's form, and the parts of an identity that they may lack."""
    if facts.experiment_id is not None:
        return facts, ()
    # Format 1 knew the first weights and the parent only by path, and hashed text otherwise.
    upgraded = replace(
        facts,
        init_from_fingerprint=settings["model"].get("init_from"),
        parent_experiment=facts.parent_checkpoint,
        text_fingerprints={},
    )
    return upgraded, _NOT_IN_FORMAT_1
