import json
import shutil
from pathlib import Path

import pytest

from tests.processes import fit
from tests.records import only_run
from tests.release.models import DOCUMENT


@pytest.fixture(scope="session")
def training_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    corpus = folder / "private" / "corpus.jsonl"
    corpus.parent.mkdir()
    corpus.write_text(f"{json.dumps({'text': DOCUMENT})}\n" * 400)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        fit(
            f"--data.train={corpus}",
            f"--data.val={corpus}",
            "--model.config.vocab_size=272",
            "--trainer.precision=32-true",
            "--trainer.max_steps=60",
            "--validate_every=30",
            "--checkpoint_every=30",
            env={"LILM_CACHE": str(folder / "cache")},
        )
    shutil.rmtree(corpus.parent)
    return folder


@pytest.fixture
def run(training_folder, isolated):
    """A finished run in the working folder, without its YAML or its data."""
    shutil.copytree(training_folder / "runs", "runs")
    return only_run()


@pytest.fixture
def tracked_run(run, store):
    """The same, as if it had been trained with MLflow on."""
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("logger: false", "logger: null"))
    return run


@pytest.fixture(autouse=True)
def library_caches(tmp_path_factory, monkeypatch):
    """These libraries read their environment once, on import."""
    home = Path(tmp_path_factory.getbasetemp(), "huggingface")
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", home / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
