"""MLflow as the view of run folders: `sync` sends a folder there, and `fetch` brings one back."""
