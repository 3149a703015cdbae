"""A pytest plug-in that makes a skip fail in CI, so that no test can skip everywhere unnoticed.

A CI job sets LILM_TEST_MAY_SKIP to a regular expression for the reasons that it accepts, such as
`cuda|ollama`, or to nothing. Where the variable is not set, any test may skip.
"""

import os
import re

import pytest

_ACCEPTED = os.environ.get("LILM_TEST_MAY_SKIP")


def _fail_unless_accepted(report):
    if _ACCEPTED is None or not report.skipped or hasattr(report, "wasxfail"):
        return report
    _, _, reason = report.longrepr
    if not _ACCEPTED or not re.search(_ACCEPTED, reason, re.IGNORECASE):
        report.outcome = "failed"
        report.longrepr = f"LILM_TEST_MAY_SKIP does not allow this. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_unless_accepted((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_unless_accepted((yield))
