"""Where a command starts: its settings, its weights, and the run to write to. It builds nothing."""
