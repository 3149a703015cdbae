import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPS = {
    "test_call.py": "def test(): pytest.skip('ollama is missing')",
    "test_mark.py": "@pytest.mark.skipif(True, reason='needs CUDA')\ndef test(): pass",
    "test_module.py": "pytest.importorskip('absent')",
}


@pytest.mark.parametrize(
    ("accepted", "outcome"),
    [(None, "3 skipped"), ("cuda|absent", "1 failed, 2 skipped"), ("", "1 failed, 2 errors")],
)
def test_only_accepted_skips_pass_in_ci(accepted, outcome):
    for name, text in SKIPS.items():
        Path(name).write_text(f"import pytest\n{text}")
    os.environ.pop("LILM_TEST_MAY_SKIP", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    if accepted is not None:
        os.environ["LILM_TEST_MAY_SKIP"] = accepted
    command = [sys.executable, "-m", "pytest", "-p", "tests.no_skips"]
    ran = subprocess.run([*command, "--continue-on-collection-errors"], capture_output=True)
    assert f"= {outcome} in " in ran.stdout.decode()
