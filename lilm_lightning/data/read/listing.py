"""The old place of `list_files`."""

from lilm_lightning.data.read.files import list_files as list_files
