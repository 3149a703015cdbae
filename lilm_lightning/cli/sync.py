import argparse
from pathlib import Path

from filelock import Timeout

from lilm_lightning.errors import UserError
from lilm_lightning.tracking.destination import Destination
from lilm_lightning.tracking.mirror import describe_failure, upload_lock
from lilm_lightning.tracking.run_folder import RunFolder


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

    from lilm_lightning.tracking.upload import Upload

    destination = Destination.from_environment()
    # Oldest first, so that a run's parent is there to be named.
    for folder in sorted(folders, key=lambda folder: folder.info().created):
        try:
            with upload_lock(folder).acquire(timeout=20):
                upload = Upload(folder, destination)
                upload.send_news()
        except Timeout:
            print(f"{folder.path}: is running, and sends its own record")
        except UserError:
            raise
        except Exception as error:  # Each kind of store fails in its own way.
            raise UserError(
                f"Cannot send {folder.path} to MLflow at {destination}: {describe_failure(error)}\n"
                "Check MLFLOW_TRACKING_URI and the server, then run this again."
            ) from error
        else:
            print(f"{folder.path}: {destination.how_to_open(upload.experiment_id, upload.run_id)}")
    return 0
