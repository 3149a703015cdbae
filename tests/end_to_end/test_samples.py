import json

import pytest

from tests.processes import fit, fit_on
from tests.records import assert_identical, only_run


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("fsdp", 2)])
def test_samples_are_written_and_leave_the_training_as_it_is(strategy, ranks):
    same = ["--trainer.max_steps=4", "--validate_every=2"]
    fit_on(strategy, ranks, *same, "--name=plain")
    fit_on(strategy, ranks, *same, '--sample_prompts=["def ", ""]', "--sample_tokens=5")
    assert_identical(only_run(), only_run("plain"))
    samples = sorted(only_run().glob("artifacts/samples/*"))
    assert [path.name for path in samples] == ["step-0000002.txt", "step-0000004.txt"]
    assert samples[-1].read_bytes().startswith(b"--- prompt ---\ndef \n--- continuation ---\n")
    table = json.loads((only_run() / "artifacts/tables/samples-step-0000004.json").read_text())
    assert table["columns"] == ["prompt", "continuation"]
    shown = [f"--- prompt ---\n{p}\n--- continuation ---\n{new}\n" for p, new in table["data"]]
    assert "\n".join(shown).encode() == samples[-1].read_bytes()


def test_a_run_whose_samples_are_not_finite_is_reported_as_diverged():
    flags = ["--validate_every=1", '--sample_prompts=["def "]', "--model.optimizer.lr=1e30"]
    stderr = fit(*flags, code=1).stderr
    assert "diverged" in stderr
    assert "Traceback" not in stderr
