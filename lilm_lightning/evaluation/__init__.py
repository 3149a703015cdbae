"""Scoring a model on validation and test text, with every token counted once."""
