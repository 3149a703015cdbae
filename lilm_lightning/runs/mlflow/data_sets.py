"""A run's sources as MLflow's data sets, which its list of runs can show and filter by."""

import json
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Run

from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.mlflow.client import retry
from lilm_lightning.runs.mlflow.params import sources_of

# MLflow's words for the splits.
_CONTEXTS = {"train": "training", "val": "validation", "test": "testing"}
_DIGEST_LENGTH = 8  # As MLflow's own. Its column shows all of it.


def send_data_sets(
    client: MlflowClient, run: Run, settings: Mapping[str, Any], facts: RunFacts
) -> None:
    """Send each source that the run has read, with the hash of its tokens as the digest.

    `settings` must be without secrets.
    """
    paths = {
        key: {name: options["path"] for name, options in sources.items() if "path" in options}
        for key, sources in sources_of(settings).items()
    }
    # A hold-out has the name of the training source that it is taken from.
    trained = dict(paths.get("data.train", {}))
    for stage in settings.get("stages", {}):
        for name, path in paths.get(f"stages.{stage}.data.train", {}).items():
            trained.setdefault(name, path)
            trained.setdefault(f"{name}-{stage}", path)  # Its name if the plain one was taken.
    inputs = run.inputs.dataset_inputs if run.inputs else []
    arrived = {(each.dataset.name, each.dataset.digest) for each in inputs}
    missing = []
    for split, context in _CONTEXTS.items():
        sources = trained | paths.get(f"data.{split}", {})
        for name, fingerprint in facts.fingerprints.get(split, {}).items():
            digest = fingerprint[:_DIGEST_LENGTH]
            if name in sources and (name, digest) not in arrived:
                data_set = Dataset(name, digest, *_origin(sources[name]))
                missing.append(DatasetInput(data_set, [InputTag("mlflow.data.context", context)]))
    if missing:
        retry(lambda: client.log_inputs(run.info.run_id, missing))


def _origin(path: str) -> tuple[str, str]:
    """Give MLflow's type of the source, and its JSON.

    A Hub name counts as a path: only the machine that trained could tell the two apart.
    """
    if path.startswith(("http://", "https://")):
        return "http", json.dumps({"url": path})
    return "s3" if path.startswith("s3://") else "local", json.dumps({"uri": path})
