"""Reading a run's record from MLflow in order to repeat it. It needs no uploaded checkpoint."""

import tempfile
from pathlib import Path

from lilm_lightning.config.yaml_file import read_yaml
from lilm_lightning.errors import UserError
from lilm_lightning.runs import recipe
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.metric_log import Curves
from lilm_lightning.runs.mlflow.client import artifact_store, connected
from lilm_lightning.runs.mlflow.destination import Destination
from lilm_lightning.runs.mlflow.stored_run import download
from lilm_lightning.runs.mlflow.tags import facts_of
from lilm_lightning.runs.mlflow.tracked_run import ID_TAG, get_fit_run, runs_of_folder
from lilm_lightning.runs.original import Original, is_result


def download_original(run_id: str) -> Original:
    """Read the settings, the recipes and the curves of an MLflow run."""
    Destination.from_environment().require_store(run_id)
    with connected(f"read the run {run_id}") as client, tempfile.TemporaryDirectory() as scratch:
        run = get_fit_run(client, run_id, {ID_TAG})
        store = artifact_store(client, run)
        names = {file.path for file in store.list_artifacts()}
        if "config.yaml" not in names:
            raise UserError(
                f"The MLflow run {run_id} has no config.yaml in {run.info.artifact_uri}.\n"
                "Make that place reachable from this machine, or give the path of the run's folder."
            )
        settings = read_yaml(download(store, "config.yaml", Path(scratch)))
        if recipe.FOLDER in names:
            download(store, recipe.FOLDER, Path(scratch))
        starts = recipe.kept_starts(Path(scratch))
        curves: Curves = {}
        for metric in filter(is_result, run.data.metrics):
            # A server keeps the points that a resume replaced, so the newest counts.
            points = sorted(client.get_metric_history(run_id, metric), key=lambda p: p.timestamp)
            curves[metric] = {point.step: point.value for point in points}
    # An earlier release kept no recipe, but sent all of its facts as tags.
    facts = RunFacts.from_tags(starts[-1].tags) if starts else facts_of(run)
    record = run.data.tags[ID_TAG], run.info.status, settings, facts, starts, curves
    return Original(f"runs:/{run_id}", *record, mlflow_run_id=run_id)


def find_relative(run_id: str, folder_id: str) -> str | None:
    """Give the MLflow id of the folder `folder_id`, if it is in the experiment of `run_id`."""
    with connected(f"find the run {folder_id}") as client:
        runs = runs_of_folder(client, client.get_run(run_id).info.experiment_id, folder_id)
    return str(runs[0].info.run_id) if runs else None
