"""Saved weights of every kind: finding, reading, writing, upgrading and keeping them."""
