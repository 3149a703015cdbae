"""Moved to `remote`."""

from lilm_lightning.data.read.remote import UnreachableError as UnreachableError
