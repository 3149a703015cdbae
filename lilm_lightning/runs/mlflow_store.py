from lilm_lightning.runs.mlflow.client import *  # noqa: F403
