"""Opening an MLflow store so that it outlasts a passing error and is safe to share."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.tracking.dbmodels.models import SqlLatestMetric, SqlMetric
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri
from sqlalchemy import text

from lilm_lightning.errors import UserError
from lilm_lightning.locks import locked
from lilm_lightning.runs.mlflow.destination import Destination

T = TypeVar("T")

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_SECONDS_FOR_A_REQUEST = "15"
_SECONDS_FOR_A_TRANSFER = "600"
# Another try would get the same answer.
_REFUSALS = ("UNAUTHENTICATED", "PERMISSION_DENIED", "INVALID_PARAMETER_VALUE")


def connect(destination: Destination) -> MlflowClient:
    # MLflow would try a request for four minutes. This makes it about 15 seconds.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    os.environ.setdefault(_TIMEOUT, _SECONDS_FOR_A_REQUEST)
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    # Its log lines quote the URI, password and all. Failures still arrive as exceptions.
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)

    uri = destination.uri
    if destination.is_server and "@" in uri:
        scheme, _, address = uri.partition("://")
        credentials, _, host = address.rpartition("@")
        user, _, password = credentials.partition(":")
        os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(user)
        os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(password)
        uri = f"{scheme}://{host}"
    if database := destination.sqlite_file:
        create_schema_once(database)
    return MlflowClient(uri)


@contextmanager
def connected(action: str) -> Iterator[MlflowClient]:
    """Open the environment's store, and make any failure a UserError that names the action."""
    destination = Destination.from_environment()
    with destination.explain_errors(action):
        yield connect(destination)


def retry(call: Callable[[], T]) -> T:
    """Repeat what MLflow does not: a request that creates something, or a download that breaks.

    Write any row that runs share through this. MLflow looks for a row and then inserts it, so of
    two first writers one fails, and finds the row on its next try.
    """
    for seconds in (0, 2, 4):
        try:
            return call()
        except (MlflowException, OSError) as error:
            if isinstance(error, MlflowException) and error.error_code in _REFUSALS:
                raise
        time.sleep(seconds)
    return call()


def get_if_exists(get: Callable[[str], T], key: str) -> T | None:
    try:
        return get(key)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


@contextmanager
def long_timeout() -> Iterator[None]:
    """Allow a slow reply, since a server is silent while it moves a checkpoint to its store."""
    before = os.environ[_TIMEOUT]
    if before == _SECONDS_FOR_A_REQUEST:
        os.environ[_TIMEOUT] = _SECONDS_FOR_A_TRANSFER
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = before


def artifact_store(client: MlflowClient, run: Run) -> ArtifactRepository:
    """Open a run's artifact store, since the client itself cannot delete an artifact."""
    uri = add_databricks_profile_info_to_artifact_uri(run.info.artifact_uri, client.tracking_uri)
    return get_artifact_repository(uri, tracking_uri=client.tracking_uri)


def delete_points(client: MlflowClient, run_id: str, key: str, steps: list[int]) -> bool:
    """Delete a metric's points from a database, or give False, as a server has no such call."""
    store = client._tracking_client.store
    if not isinstance(store, SqlAlchemyStore):
        return False
    with store.ManagedSessionMaker(read_only=False) as session:
        points = session.query(SqlMetric).filter_by(run_uuid=run_id, key=key)
        for step in steps:
            points.filter_by(step=step).delete()
        session.query(SqlLatestMetric).filter_by(run_uuid=run_id, key=key).delete()
        if last := points.order_by(SqlMetric.step.desc(), SqlMetric.timestamp.desc()).first():
            columns = SqlLatestMetric.__table__.columns.keys()
            session.add(SqlLatestMetric(**{name: getattr(last, name) for name in columns}))
    return True


def put_metric_first(client: MlflowClient, run_id: str, key: str) -> None:
    """Make a metric the run's first, which the Compare page opens on. Only SQLite allows that."""
    store = client._tracking_client.store
    if isinstance(store, SqlAlchemyStore) and store.db_type == "sqlite":
        # It gives a run's metrics in the order of their rows.
        statement = text(
            "UPDATE latest_metrics SET rowid = (SELECT min(rowid) - 1 FROM latest_metrics) "
            "WHERE run_uuid = :run AND key = :key"
        )
        with store.ManagedSessionMaker(read_only=False) as session:
            session.execute(statement, {"run": run_id, "key": key})


def create_schema_once(database: Path) -> None:
    """Build a new database aside and move it in, since a race or kill leaves half a schema."""
    with locked(Path(f"{database}.lock")):
        if database.exists() and database.stat().st_size:
            return
        with tempfile.TemporaryDirectory() as scratch:
            fresh = Path(scratch, "mlflow.db")
            store = SqlAlchemyStore(f"sqlite:///{fresh}", _artifact_root(database).as_uri())
            store.engine.dispose()
            Path(shutil.move(fresh, f"{database}.partial")).replace(database)


def _artifact_root(database: Path) -> Path:
    return database.parent / "mlartifacts"


def find_experiment(client: MlflowClient, destination: Destination) -> Experiment | None:
    """Give the experiment that the environment names, or None if it is still to be created."""
    if given := destination.experiment_id:
        experiment = get_if_exists(client.get_experiment, given)
        if experiment is None:
            raise UserError(f"MLFLOW_EXPERIMENT_ID is {given}, which {destination} does not have.")
        if destination.experiment_name and experiment.name != destination.experiment:
            raise UserError("MLFLOW_EXPERIMENT_ID and MLFLOW_EXPERIMENT_NAME differ. Unset one.")
        return experiment
    if destination.parent_run_id and not destination.experiment_name:
        return client.get_experiment(client.get_run(destination.parent_run_id).info.experiment_id)
    return client.get_experiment_by_name(destination.experiment)


def experiment_id(client: MlflowClient, destination: Destination) -> str:
    name, database = destination.experiment, destination.sqlite_file
    # Beside the database, where MLflow would use the working folder of the moment.
    artifacts = _artifact_root(database).as_uri() if database else None
    # Opens MLflow's view of training runs, not its view of traces.
    tags = {"mlflow.experimentKind": "custom_model_development"}

    def create() -> Experiment | None:
        if not client.get_experiment_by_name(name):  # Another run may have been faster.
            client.create_experiment(name, artifacts, tags)
        return client.get_experiment_by_name(name)

    experiment = find_experiment(client, destination) or retry(create)
    assert experiment is not None
    if experiment.lifecycle_stage != "active":
        raise UserError(
            f"The MLflow experiment {experiment.name!r} was deleted. Restore it, or choose another."
        )
    return str(experiment.experiment_id)
