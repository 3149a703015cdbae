"""Moved to `hub` and `remote`."""

from lilm_lightning.data.read.hub import download_if_there as download_if_there
from lilm_lightning.data.read.remote import http_status as http_status
