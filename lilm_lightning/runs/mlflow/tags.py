"""A run's facts as MLflow's tags. Those that only the program needs are kept out of sight."""

from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag

from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.mlflow.names import Keys, in_parts

#: MLflow's pages show no tag that begins with `mlflow.`.
HIDDEN = "mlflow.lilm."
TAG_LENGTH = 8000


def send_tags(
    client: MlflowClient, run: Run, tags: Mapping[str, str], reserved: list[str]
) -> list[str]:
    """Send a folder's tags under keys that MLflow takes, and say which were renamed."""
    facts = RunFacts.from_tags(tags)
    internal = facts.internal_tags()
    named = {(HIDDEN if name in internal else "") + name: text for name, text in tags.items()}
    if facts.command and "mlflow.source.name" not in run.data.tags:  # A launcher's own stays.
        source = {"mlflow.source.name": f"lightning {facts.command}", "mlflow.source.type": "LOCAL"}
        named = source | named
    keys = Keys(also_allowed=":", reserved=reserved)
    # Names that need no change get their key first.
    names = sorted(named, key=lambda name: Keys(":")[name] != name)
    set_tags(client, run, {keys[name]: named[name] for name in names})
    return keys.describe_renamed("tag")


def set_tags(client: MlflowClient, run: Run, tags: Mapping[str, str]) -> None:
    parts = [part for key, text in tags.items() for part in in_parts(key, text, TAG_LENGTH)]
    changed = [RunTag(key, text) for key, text in parts if run.data.tags.get(key) != text]
    client.log_batch(run.info.run_id, tags=changed)


def facts_of(run: Run) -> RunFacts:
    """Read the facts from an MLflow run's tags, which earlier releases did not hide."""
    tags = run.data.tags
    hidden = {key.removeprefix(HIDDEN): tags[key] for key in tags if key.startswith(HIDDEN)}
    return RunFacts.from_tags(
        {key: tags[key] for key in tags if not key.startswith(HIDDEN)} | hidden
    )
