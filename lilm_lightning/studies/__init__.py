"""Studies: running variants over seeds, and judging the results."""
