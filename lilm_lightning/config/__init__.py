"""From YAML files and flags to a finished run."""
