from lilm_lightning.runs.mlflow.fetch import *  # noqa: F403
