from lilm_lightning.runs.mlflow.sync import Receipt, sync
from lilm_lightning.runs.run_folder import RunFolder


def send_run(folder: RunFolder, _: object) -> Receipt:
    return sync(folder)
