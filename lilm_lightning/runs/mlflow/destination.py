"""Where runs are tracked. Knowing that needs no MLflow import."""

import os
import posixpath
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

_SQLITE = "sqlite:///"
_DATABRICKS = "databricks"


@dataclass(frozen=True)
class Destination:
    """What MLflow's environment variables ask for. Its client reads those of logins by itself."""

    uri: str
    experiment_name: str | None
    experiment_id: str | None
    #: The run that a launcher, such as `mlflow run`, has opened. New runs become its children.
    parent_run_id: str | None
    #: Tags for new runs, as a JSON object.
    context: str | None

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db",
            os.environ.get("MLFLOW_EXPERIMENT_NAME"),
            os.environ.get("MLFLOW_EXPERIMENT_ID"),
            os.environ.get("MLFLOW_RUN_ID"),
            os.environ.get("MLFLOW_RUN_CONTEXT"),
        )

    @property
    def experiment(self) -> str:
        name = self.experiment_name or "lilm"
        # There an experiment is a path in the workspace, and every workspace has /Shared.
        return posixpath.join("/Shared", name) if self.uri.startswith(_DATABRICKS) else name

    def __str__(self) -> str:
        return str(redact(self.uri))

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def sqlite_file(self) -> Path | None:
        if not self.uri.startswith(_SQLITE):
            return None
        return Path(self.uri.removeprefix(_SQLITE).partition("?")[0]).resolve()

    @property
    def is_missing(self) -> bool:
        """Whether it is a database file that does not exist, which a look-up must not create."""
        return self.sqlite_file is not None and not self.sqlite_file.is_file()

    def require_store(self, run_id: str) -> None:
        if self.is_missing:
            raise UserError(
                f"There is no MLflow store {self.sqlite_file} to look the run {run_id} up in.\n"
                "Set MLFLOW_TRACKING_URI, or go to the folder that holds mlflow.db."
            )

    def address_of(self, page: str) -> str:
        """Give the address of a page such as `experiments/1/runs`."""
        if self.is_server:
            scheme, _, address = self.uri.partition("://")
            return f"{scheme}://{address.rpartition('@')[2].partition('?')[0].rstrip('/')}/#/{page}"
        if self.uri.startswith(_DATABRICKS):
            return f"/ml/{page} in your Databricks workspace"
        return f"http://127.0.0.1:5000/#/{page}"

    def how_to_open(self, page: str) -> str:
        if self.is_server or self.uri.startswith(_DATABRICKS):
            return self.address_of(page)
        command = "mlflow ui"
        if self.sqlite_file != Path("mlflow.db").resolve():
            command += f" --backend-store-uri {shlex.quote(str(self))}"
        return f"`{command}`, then {self.address_of(page)}"

    @contextmanager
    def explain_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each kind of store fails in its own way.
            raise UserError(
                f"Cannot {action} in MLflow at {self}: {describe_failure(error)}\n"
                "Check the server and the MLFLOW_ variables, then run this again."
            ) from error


def describe_failure(error: Exception) -> str:
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    return str(redact(str(cause).strip() or type(cause).__name__)).splitlines()[0][:300]
