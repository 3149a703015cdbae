"""Where runs are tracked. Knowing that needs no MLflow import."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lilm_lightning.redaction import redact

_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Destination:
    uri: str
    experiment: str

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db",
            os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lilm",
        )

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

    def how_to_open(self, experiment_id: str, run_id: str) -> str:
        page = f"#/experiments/{experiment_id}/runs/{run_id}"
        if self.is_server:
            scheme, _, address = self.uri.partition("://")
            return f"{scheme}://{address.rpartition('@')[2].partition('?')[0].rstrip('/')}/{page}"
        command = "mlflow ui"
        if self.sqlite_file != Path("mlflow.db").resolve():
            command += f" --backend-store-uri {shlex.quote(str(self))}"
        return f"`{command}`, then http://127.0.0.1:5000/{page}"
