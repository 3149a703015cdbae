from lilm_lightning.runs.mlflow.destination import *  # noqa: F403
