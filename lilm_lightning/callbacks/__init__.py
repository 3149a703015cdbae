"""One callback for each concern of a run. Lightning calls their batch hooks once a step."""
