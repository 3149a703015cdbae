"""One callback for each concern of a run."""
