from lilm_lightning.runs.mlflow.background import BackgroundSync

Mirror = BackgroundSync
