"""The `lightning` command: one thin file for each subcommand."""
