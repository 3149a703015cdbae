"""Checkpoints in an artifact store, and the run folders that are rebuilt from it."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from lilm_lightning.errors import UserError
from lilm_lightning.runs.mlflow import stored_run
from lilm_lightning.runs.mlflow.fetch import catch_up, fetch_newest_run, folder_of_mlflow_run
from lilm_lightning.runs.mlflow.sync import Cache, sync
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from tests.processes import free_port
from tests.records import mlflow_curve, mlflow_runs

pytestmark = pytest.mark.usefixtures("store", "command")


def new_run(*steps, name="it's x"):
    info = RunInfo(name, tags={"upload_checkpoints": "true"})
    run = RunFolder.create(Path("first"), info, {"name": name})
    save(run, *steps)
    run.release()
    return run


def save(run, *steps, **settings):
    for step in steps:
        run.metrics.append(step, {"train/loss": 1 / step})
        run.checkpoint_path(step).parent.mkdir(exist_ok=True)
        content = {"weights": torch.full([999], step), "experiment": {"settings": settings}}
        torch.save(content, run.checkpoint_path(step))


def stored(pattern="*.ckpt"):
    return sorted(Path("mlartifacts").rglob(pattern))


def stored_steps():
    return [int(path.stem[5:12]) for path in stored()]


def fetch(root="second"):
    """As `fit --ckpt_path last` does."""
    if folder := fetch_newest_run("it's x", Path(root)):
        catch_up(folder)
    return folder


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_run_moves_between_machines_with_one_retention_and_one_mlflow_run(monkeypatch):
    first = new_run(1, 2, 3)
    (first.path / "kept").mkdir()
    (first.path / "kept" / "step-0000001").touch()
    run_id = sync(first).run_id
    sync(first)
    assert stored_steps() == [1, 2, 3] and len(stored("*.zip")) == 2
    shutil.move("first", "lost")

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "another")
    second = folder_of_mlflow_run(run_id, Path("second"))
    assert list(second.checkpoints()) == [3] and second.saved_steps() == [1, 2, 3]
    for name in (
        "config.yaml",
        "metrics.jsonl",
        "kept/step-0000001",
        "checkpoints/step-0000003.ckpt",
    ):
        assert (second.path / name).read_bytes() == next(Path("lost").rglob(name)).read_bytes()
    second.rewind(3)
    save(second, 4)
    second.discard_checkpoint(2)
    assert sync(second).run_id == run_id and stored_steps() == [1, 3, 4]

    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    shutil.move("lost", "first")
    sync(first)
    assert stored_steps() == [1, 3, 4]
    catch_up(first)
    assert max(first.checkpoints()) == 4 and first.metrics.final() == {"train/loss": 1 / 4}
    first.rewind(4)
    save(first, 5)
    assert sync(first).run_id == run_id
    client, (tracked,) = mlflow_runs()
    assert list(mlflow_curve(client, tracked)) == [1, 2, 3, 4, 5]


def test_deleting_files_by_hand_deletes_nothing_in_the_store_and_sync_mends_the_store(command):
    run = new_run(1, 2)
    command("sync", run.path)
    stored()[0].unlink()
    stored()[0].write_bytes(b"cut short")
    command("sync", run.path)
    assert [path.read_bytes() for path in stored()] == [
        p.read_bytes() for p in run.checkpoints().values()
    ]
    shutil.rmtree(run.path / "checkpoints")
    command("sync", run.path)
    assert stored_steps() == [1, 2]
    catch_up(run)
    assert list(run.checkpoints()) == [2]


def test_a_failure_at_any_point_leaves_a_whole_checkpoint_to_go_on_from(monkeypatch):
    class Killed(BaseException):
        pass

    run = new_run(1)
    sync(run)
    calls_left = 0

    def failing(method):
        def call(store, path, *more):
            nonlocal calls_left
            if (calls_left := calls_left - 1) != -1:
                return method(store, path, *more)
            if more:  # A store that shows half of a file.
                method(store, path, *more)
                half = Path(store.artifact_dir, more[0] or "", Path(path).name)
                half.write_bytes(half.read_bytes()[:200])
            raise Killed

        return call

    for name in ("log_artifact", "delete_artifacts"):
        method = getattr(LocalArtifactRepository, name)
        monkeypatch.setattr(LocalArtifactRepository, name, failing(method))
    reached = []
    for step in count(2):
        save(run, step)
        run.discard_checkpoint(step - 1)
        calls_left = step - 2
        with suppress(Killed):
            sync(run)
        was_killed, calls_left = calls_left < 0, -1
        ((found, path),) = fetch(f"machine-{step}").checkpoints().items()
        assert torch.load(path)["weights"][0] == found
        reached.append(step - found)
        assert sync(run).is_whole and stored_steps() == [step]
        if not was_killed:
            break
    assert reached[:2] == [1, 1] and set(reached[2:]) == {0}


def test_a_checkpoint_that_is_pruned_on_its_way_still_arrives(monkeypatch):
    run, log_artifact, seen = new_run(1), LocalArtifactRepository.log_artifact, []

    def slow(store, path, *more):
        if path.endswith(".ckpt"):
            seen.append(stored_steps())
            if (step := max(run.checkpoints())) < 4:
                save(run, step + 1)
                run.discard_checkpoint(step)
        log_artifact(store, path, *more)

    monkeypatch.setattr(LocalArtifactRepository, "log_artifact", slow)
    assert sync(run).is_whole
    assert seen == [[], [1], [2], [3]] and stored_steps() == run.saved_steps() == [4]


def test_metrics_arrive_while_a_checkpoint_is_on_its_way(monkeypatch):
    run, cache, log_artifact = new_run(1), Cache(), LocalArtifactRepository.log_artifact

    def slow(store, path, *more):
        if path.endswith(".ckpt"):
            run.metrics.append(9, {"train/loss": 7})
            with ThreadPoolExecutor(1) as pool:
                pool.submit(sync, run, checkpoints=False, cache=cache).result()
        log_artifact(store, path, *more)

    monkeypatch.setattr(LocalArtifactRepository, "log_artifact", slow)
    assert sync(run, cache=cache).is_whole
    assert mlflow_runs()[1][0].data.metrics == {"train/loss": 7}
    monkeypatch.setattr(LocalArtifactRepository, "log_artifact", log_artifact)
    save(run, 10)
    assert sync(run, cache=cache).is_whole and stored_steps() == [1, 10]


def test_a_step_that_is_saved_again_is_sent_again_but_not_over_the_first(monkeypatch):
    run = new_run(1)
    sync(run)
    (first,) = stored()
    run.checkpoint_path(1).touch()
    assert sync(run).is_whole and stored() == [first]
    save(run, 1, validated=True)
    with monkeypatch.context() as patch:
        patch.setattr(stored_run, "add_record", lambda *_: 1 / 0)
        assert not sync(run).is_whole
    assert fetch().checkpoint_path(1).read_bytes() == first.read_bytes()
    assert sync(run).is_whole and len(stored()) == 1
    assert fetch("third").checkpoint_path(1).read_bytes() == run.checkpoint_path(1).read_bytes()


def test_damage_in_the_store_falls_back_and_is_mended_by_the_resumed_run():
    run = new_run(1, 2)
    run.update("FINISHED")
    sync(run)
    flip_a_bit(stored()[1])
    second = fetch()
    assert list(second.checkpoints()) == [1] and second.status() == "KILLED"
    second.rewind(1)
    save(second, 2)
    sync(second)
    assert list(fetch("third").checkpoints()) == [2]
    flip_a_bit(stored("*.zip")[-1])
    assert fetch("fourth").checkpoints()
    for path in stored():
        flip_a_bit(path)
    with pytest.raises(UserError, match="is whole"):
        fetch("fifth")
    assert not list(Path("fifth").rglob("run.json"))
    shutil.rmtree("mlartifacts")
    with pytest.raises(UserError, match="has no checkpoint in"):
        fetch("fifth")


def test_a_download_that_fails_is_not_taken_for_damage(monkeypatch):
    sync(new_run(1, 2))
    download = LocalArtifactRepository.download_artifacts

    def cut_off(store, name, folder):
        if name.endswith("2.ckpt"):
            raise ConnectionError("Cut off.")
        return download(store, name, folder)

    monkeypatch.setattr(LocalArtifactRepository, "download_artifacts", cut_off)
    with pytest.raises(UserError, match="Cut off"):
        fetch()


def test_a_damaged_checkpoint_and_one_with_a_secret_stay_here():
    run = new_run(1)
    sync(run)
    save(run, 2, data={"train": "http://SECRET@host/a"})
    save(run, 3)
    flip_a_bit(run.checkpoint_path(3))
    run.discard_checkpoint(1)
    notes = " ".join(sync(run).notes)
    assert "is damaged" in notes and "may hold a secret" in notes and stored_steps() == [1]


def test_a_fetched_copy_of_a_live_run_adds_scores_and_changes_nothing_else():
    run = new_run(1)
    trainer = RunFolder(run.path)
    trainer.claim()
    sync(run)
    copy = fetch()
    save(run, 2)
    sync(run)
    copy.metrics.append(1, {"eval/task": 7})
    sync(copy)
    (tracked,) = mlflow_runs()[1]
    assert tracked.info.status == "RUNNING" and stored_steps() == [1, 2]
    assert tracked.data.metrics == fetch().metrics.final() == {"train/loss": 0.5, "eval/task": 7}


def test_ranks_that_ask_at_once_fetch_once(capfd):
    sync(new_run(1, 2))
    with ThreadPoolExecutor(4) as pool:
        folders = list(pool.map(lambda _: fetch(), range(4)))
    assert {tuple(folder.checkpoints()) for folder in folders} == {(2,)}
    folders[0].claim()
    assert fetch().path == folders[0].path
    assert capfd.readouterr().err.count("Fetching") == 1


def test_the_newest_run_of_the_name_is_found_or_the_search_fails(monkeypatch):
    assert fetch() is None
    runs = [new_run(1), new_run(2), new_run(), new_run(3, name="other"), new_run(3, name="it_s x")]
    unsaved = sync(new_run(4), checkpoints=False).run_id
    for run in runs:
        sync(run)
    assert fetch().path.name == runs[2].path.name
    runs[0].rewind(1)
    sync(runs[0])
    assert fetch("resumed-since").path.name == runs[0].path.name
    shutil.copytree(runs[1].path, Path("unrelated", *runs[1].path.parts[1:]))
    assert fetch("unrelated").path.name == runs[1].path.name
    shutil.rmtree("first")
    with pytest.raises(UserError, match="none was uploaded"):
        folder_of_mlflow_run(unsaved, Path("second"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    assert fetch("unrelated") is None
    with pytest.raises(UserError, match="Cannot look for a run"):
        fetch("third")
