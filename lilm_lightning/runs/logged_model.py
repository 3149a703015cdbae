"""An export as an MLflow model of its run, and as a registered version."""

import shutil
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from lilm_lightning.runs.destination import Destination
from lilm_lightning.runs.mlflow_store import connect, experiment_id, long_timeout
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.sending import send_run

_LOADER = "lilm_served_model"
_SIGNATURE = ModelSignature(
    inputs=Schema([ColSpec("string")]),
    outputs=Schema([ColSpec("string")]),
    params=ParamSchema(
        [
            ParamSpec("max_new_tokens", "long", 0),
            ParamSpec("temperature", "double", 1.0),
            ParamSpec("top_k", "long", 0),
            ParamSpec("top_p", "double", 1.0),
            ParamSpec("seed", "long", -1),
        ]
    ),
)


def log_export(
    export: Path,
    run: RunFolder | None,
    step: int,
    transformers: str,
    register_as: str | None,
    label: str = "",
) -> str:
    """Gives the model's URI. `transformers` is the requirement that the export's code has."""
    destination = Destination.from_environment()
    with destination.explain_errors("log the model"):
        client = connect(destination)
        run_id = send_run(run, destination).run_id if run else None
        # mlflow.pyfunc.log_model would log the step's metrics a second time.
        logged = client.create_logged_model(
            experiment_id(client, destination), f"step-{step}{label}", source_run_id=run_id
        )
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            # With an example, MLflow would load the model, which needs transformers.
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            loader, packed = Path(scratch, f"{_LOADER}.py"), str(Path(scratch, "model"))
            shutil.copyfile(Path(__file__).with_name("served_model.py"), loader)
            mlflow.pyfunc.save_model(
                packed,
                loader_module=_LOADER,
                code_paths=[str(loader)],
                data_path=str(export.resolve()),
                signature=_SIGNATURE,
                pip_requirements=[f"torch=={version('torch').partition('+')[0]}", transformers],
                mlflow_model=Model(run_id=run_id, model_id=logged.model_id),
            )
            with long_timeout():
                client.log_model_artifacts(logged.model_id, packed)
        client.finalize_logged_model(logged.model_id, "READY")
        if run_id:
            client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step)])
    if register_as is None:
        return f"models:/{logged.model_id}"
    with destination.explain_errors(f"register models:/{logged.model_id}"):
        return _register(client, register_as, logged.model_id, run_id)


def _register(client: MlflowClient, name: str, model_id: str, run_id: str | None) -> str:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    added = client.create_model_version(name, f"models:/{model_id}", run_id, model_id=model_id)
    return f"models:/{name}/{added.version}"
