"""The old place of `flatten`."""

from lilm_lightning.config.yaml_file import flatten as flatten
