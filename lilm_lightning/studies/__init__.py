"""Studies: running variants over seeds, judging the results, and costing an experiment."""
