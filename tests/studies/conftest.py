import json
import multiprocessing.forkserver

import pytest

from tests.studies.sweeps import SWEEP


@pytest.fixture
def sweep(command):
    """Sweeps in this process, whose runs are then forked from the tests' own server."""
    multiprocessing.forkserver.ensure_running()
    return lambda *flags, code=0: command(*SWEEP, *flags, code=code)


@pytest.fixture
def results(command):
    def by_variant(study="s"):
        rows = json.loads(command("compare", study, "--format=json").out)
        return {row["variant"]: row for row in rows}

    return by_variant
