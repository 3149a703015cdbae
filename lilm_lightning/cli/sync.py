import argparse
from pathlib import Path

from filelock import Timeout

from lilm_lightning.errors import UserError
from lilm_lightning.runs.destination import Destination
from lilm_lightning.runs.mirror import upload_lock
from lilm_lightning.runs.run_folder import RunFolder


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "lightning sync",
        description="Send what MLflow lacks of some runs to MLFLOW_TRACKING_URI, or to mlflow.db.",
    )
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", type=Path, help="A run, or a folder of runs."
    )
    folders = []
    for path in parser.parse_args(arguments).runs:
        if not (found := [RunFolder(info.parent) for info in path.rglob("run.json")]):
            raise UserError(f"There is no run at {path}. Runs are in runs/<name>/<run>.")
        folders += found

    from lilm_lightning.runs.lookup import explain_mlflow_errors
    from lilm_lightning.runs.upload import Upload

    destination = Destination.from_environment()
    # Oldest first, so that a run's parent is there to be named.
    for folder in sorted(folders, key=lambda folder: folder.info().created):
        with explain_mlflow_errors(f"record {folder.path}", destination):
            try:
                with upload_lock(folder).acquire(timeout=20):
                    upload = Upload(folder, destination)
                    upload.send_news()
                news = destination.how_to_open(upload.experiment_id, upload.run_id)
            except Timeout:
                news = "is running, and sends its own record"
        print(f"{folder.path}: {news}")
    return 0
