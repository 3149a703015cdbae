"""Run folders, which are the record, and MLflow, which is the view of them."""

import os

# MLflow reads this as it is imported, also by a user's own logger.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
