"""Cost and memory before a run."""
