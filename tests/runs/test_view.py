"""What MLflow is told to show: lists, params, tags, data sets, tables and a study's page."""

import json
import re
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED
from sqlalchemy import Engine, event

from lilm_lightning.atomic import write_text
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.mlflow.sync import Cache, sync
from lilm_lightning.runs.mlflow.tags import facts_of
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.runs.scores import write_directions
from tests.records import mlflow_curve, mlflow_runs

pytestmark = pytest.mark.usefixtures("store", "command")


def new_run(name="x", metrics=None, settings=None, **facts):
    info = RunInfo(name, tags=RunFacts(**{"command": "fit"} | facts).to_tags())
    run = RunFolder.create(Path("runs"), info, {"name": name, **(settings or {})})
    if metrics:
        run.metrics.append(1, metrics)
    run.update("FINISHED")
    return run


def tracked(run):
    receipt = sync(run)
    assert receipt.is_whole, receipt.notes
    return mlflow_runs()[0].get_run(receipt.run_id)


def opened(run):
    """The columns that the run's link shows, and the names of the runs in their order."""
    key = re.search(r"viewStateShareKey=([\w-]+)", sync(run).link)[1]
    client = mlflow_runs()[0]
    experiment = client.get_experiment_by_name("lilm")
    view = json.loads(experiment.tags[f"mlflow.sharedViewState.{key}"])
    view = json.loads(view["state"]) if "state" in view else view
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    runs = client.search_runs([experiment.experiment_id], view["searchFilter"], order_by=[order])
    columns = [name.split("`")[1] for name in view["columnOrder"] if "attributes" not in name]
    return columns, [found.info.run_name for found in runs]


def optimizer(kind, **arguments):
    return {"model": {"optimizer": {"class_path": kind, "init_args": arguments}}}


def test_a_list_has_the_runs_of_one_command_and_the_settings_that_differ():
    sync(new_run("a", {"val/loss": 2}, {"seed_everything": 1} | optimizer("A", lr=1, betas=[0])))
    sync(new_run("b", {"val/loss": 3}, {"seed_everything": 2} | optimizer("M", lr=1)))
    sync(new_run("in-study", {"val/loss": 0}, {"other": 1}, study_run="s"))
    test = new_run("t", {"test/loss": 1, "test/tokens": 9}, command="test")
    assert opened(test) == (["test/loss"], ["t"])
    last = new_run("c", {"val/loss": 1}, {"seed_everything": 1} | optimizer("M", lr=2))
    columns = ["val/loss", "model.optimizer", "model.optimizer.lr", "seed_everything"]
    assert opened(last) == (columns, ["c", "a", "b"])


def test_an_unrelated_run_does_not_crowd_out_what_sets_similar_runs_apart():
    for name, shape, lr in ("a", 1, 1), ("b", 1, 2), ("unrelated", 2, 1):
        settings = {"model": {"config": {f"k{n}": shape for n in range(20)}, "optimizer.lr": lr}}
        columns, _ = opened(new_run(name, {"val/loss": 1}, settings))
    assert columns[:2] == ["val/loss", "model.optimizer.lr"] and len(columns) == 13


def test_the_nulls_and_refused_keys_of_an_earlier_release_make_no_column():
    old = tracked(new_run("old", {"val/loss": 2}))
    for key, value in {"data.test": "null", "trainer.barebones": "false"}.items():
        mlflow_runs()[0].log_param(old.info.run_id, key, value)
    assert opened(new_run("new", {"val/loss": 1})) == (["val/loss"], ["new", "old"])


@pytest.mark.parametrize(
    ("metric", "stated", "order"),
    [
        ("val/exact_match", None, ["more", "less", "sure"]),
        ("val/it's", False, ["sure", "less", "more"]),
        ("val/exact_match", False, ["sure", "less", "more"]),
        ("val/unknown", None, ["less", "sure", "more"]),
    ],
)
@pytest.mark.parametrize("in_study", [False, True])
def test_the_ranking_metric_orders_a_list_in_its_own_direction(metric, stated, order, in_study):
    study = new_run("study", command="sweep")
    facts = {"ranked_by": metric, "study_run": study.info().id if in_study else None}
    for name, score, loss in [("less", 2, 1), ("more", 3, 3), ("sure", 1, 2)]:
        run = new_run(name, {"val/loss": loss, metric: score}, **facts)
        write_directions(run, {} if stated is None else {metric: stated})
        sync(run)
    columns, names = opened(study if in_study else run)
    assert set(columns) == {"val/loss", metric.replace("'", "_")} and names == order


def test_a_task_is_found_without_its_endings_and_only_scores_are_columns():
    beside = ("exact_match_stderr", "answers", "mine_fingerprint", "mine_errors", "exact_match")
    metrics = {"val/loss": 1, "eval/quiz-chat/acc": 1} | {f"val/{name}": 1 for name in beside}
    sync(run := new_run("asked", metrics, ranked_by="eval/quiz/acc"))
    assert set(opened(run)[0]) == {"eval/quiz-chat/acc", "val/loss", "val/exact_match"}


def test_other_tokenizers_are_ranked_by_bits_per_byte():
    sync(new_run("bytes", {"val/loss": 1, "val/bits_per_byte": 2}, tokenizer_fingerprint="a"))
    bpe = new_run("bpe", {"val/loss": 3, "val/bits_per_byte": 1}, tokenizer_fingerprint="b")
    assert opened(bpe) == (["val/bits_per_byte", "val/loss"], ["bpe", "bytes"])


def test_imported_models_are_listed_by_their_scores():
    for name, score in ("weak", 0.2), ("strong", 0.7):
        scores = {"eval/quiz/acc": score, "eval/quiz/acc_stderr": 0.1, "eval/quiz/fingerprint": 5}
        sync(run := new_run(name, scores, command="evaluate"))
    assert opened(run) == (["eval/quiz/acc"], ["strong", "weak"])


def test_a_store_that_refuses_views_still_gets_the_run_and_links_to_it(monkeypatch):
    attempts = []

    def refuse(*arguments):
        attempts.append(arguments)
        raise MlflowException("No.", PERMISSION_DENIED)

    monkeypatch.setattr(MlflowClient, "set_experiment_tag", refuse)
    receipt = sync(new_run(metrics={"val/loss": 1}))
    assert receipt.is_whole and receipt.link.endswith(f"/runs/{receipt.run_id}")
    assert receipt.notes == ["MLflow's list of runs was not set up: No."]
    assert len(attempts) == 1


@pytest.mark.parametrize("row", ["INTO datasets", "mlflow.runColor", "mlflow.sharedViewState"])
def test_a_run_is_whole_when_another_inserts_a_shared_row_just_before_it(row):
    data, hashes = {"data": {"train": "t.txt"}}, {"train": {"t": "1"}}
    fast = new_run("fast", {"val/loss": 1}, data | {"lr": 1}, fingerprints=hashes)
    slow = new_run("slow", {"val/loss": 1}, data | {"lr": 2}, fingerprints=hashes)
    rivals, receipts = [fast], []

    def overtake(connection, cursor, statement, values, *_):
        if rivals and statement.startswith("INSERT") and row in f"{statement} {values}":
            receipts.append(sync(rivals.pop()))

    event.listen(Engine, "before_cursor_execute", overtake)
    try:
        receipts.append(sync(slow))
    finally:
        event.remove(Engine, "before_cursor_execute", overtake)
    assert [(each.is_whole, each.notes) for each in receipts] == [(True, [])] * 2
    assert receipts[0].list_page and receipts[0].list_page == receipts[1].list_page
    client, both = mlflow_runs()
    assert [len(run.inputs.dataset_inputs) for run in both] == [1, 1]
    # The slow run had read the list when it was alone in it.
    assert len({run.data.tags["mlflow.runColor"] for run in both}) == 2
    view = client.get_experiment_by_name("lilm").tags["mlflow.sharedViewState.lilm-fit"]
    assert "params.`lr`" in view


def test_a_live_run_gets_validation_first_and_its_tokens_follow_a_resume():
    run, cache = new_run(), Cache()
    run.update("RUNNING")
    for step in (1, 2, 3, 4):
        run.metrics.append(step, {"train/loss": 1, "train/tokens": 10 * step})
        if step % 2 == 0:
            run.metrics.append(step, {"val/loss": 1})
        sync(run, cache=cache)
    client, (found,) = mlflow_runs()
    assert next(iter(client.get_run(found.info.run_id).data.metrics)) == "val/loss"
    assert mlflow_curve(client, found, "train/tokens_at_validation") == {2: 20, 4: 40}
    run.rewind(2)
    run.update("FINISHED")
    assert next(iter(tracked(run).data.metrics)) == "val/loss"
    assert mlflow_curve(client, found, "train/tokens_at_validation") == {2: 20}


def test_a_variant_has_one_colour_and_a_picked_colour_stays():
    def colours():
        return [run.data.tags["mlflow.runColor"] for run in mlflow_runs()[1]]

    ids = [tracked(new_run(study_run="s", study_variant=v)).info.run_id for v in "abab"]
    a, b, *again = colours()
    assert a != b and again == [a, b]
    client = mlflow_runs()[0]
    client.set_tag(ids[0], "mlflow.runColor", "#000000")
    client.set_tag(ids[1], "mlflow.runColor", a)  # As if it had started together with the first.
    sync(new_run(study_run="s", study_variant="c"))
    picked, b, a, other_b, c = colours()
    assert picked == "#000000" and b == other_b and len({a, b, c}) == 3


def test_each_source_is_a_data_set_and_has_params_of_its_own():
    web = "https://ann:SECRET@127.0.0.1/web.txt?signature=SECRET"
    train = [{"path": web, "weight": 3, "column": None}, {"path": "a.txt", "weight": 1}]
    stop = {"class_path": "lib.Stop", "init_args": {"patience": 2, "mode": None}}
    late = [{"stage": "main", "weight": 2}, {"path": "s3://b/c.txt", "name": "late", "weight": 1}]
    settings = {
        "data": {"train": train, "val": None, "test": "unread.txt"},
        "stages": {"end": {"data.train": late}},
        "trainer": {"callbacks": [stop, stop], "barebones": False},
        "sample_prompts": [],
    }
    hashes = {"train": {"web": "1", "a": "2", "late": "3"}, "val": {"a": "4"}}
    run = new_run(settings=settings, fingerprints=hashes)
    sync(run)
    found, shown = tracked(run), "https://***@127.0.0.1/web.txt?signature=***"
    assert found.data.params == {
        "name": "x",
        "data.train": f"{shown}, a.txt",
        "data.train.web.path": shown,
        "data.train.web.weight": "3",
        "data.train.a.path": "a.txt",
        "data.train.a.weight": "1",
        "data.test": "unread.txt",
        "data.test.unread.path": "unread.txt",
        "stages.end.data.train": "stage main, s3://b/c.txt",
        "stages.end.data.train.main.weight": "2",
        "stages.end.data.train.late.weight": "1",
        "stages.end.data.train.late.path": "s3://b/c.txt",
        "trainer.callbacks": "lib.Stop, lib.Stop",
        "trainer.callbacks.Stop.patience": "2",
        "trainer.callbacks.Stop-2.patience": "2",
    }
    data_sets = [
        (each.dataset.digest, each.dataset.name, each.tags[0].value, each.dataset.source)
        for each in found.inputs.dataset_inputs
    ]
    assert sorted(data_sets) == [
        ("1", "web", "training", json.dumps({"url": shown})),
        ("2", "a", "training", '{"uri": "a.txt"}'),
        ("3", "late", "training", '{"uri": "s3://b/c.txt"}'),
        ("4", "a", "validation", '{"uri": "a.txt"}'),
    ]
    assert b"SECRET" not in Path("mlflow.db").read_bytes()


def test_a_stages_source_whose_name_was_taken_has_its_own_path():
    settings = {"data": {"train": "a/t.txt"}, "stages": {"two": {"data.train": "b/t.txt"}}}
    found = tracked(new_run(settings=settings, fingerprints={"train": {"t": "1", "t-two": "2"}}))
    sources = {each.dataset.name: each.dataset.source for each in found.inputs.dataset_inputs}
    assert sources == {"t": '{"uri": "a/t.txt"}', "t-two": '{"uri": "b/t.txt"}'}


def test_internal_tags_are_out_of_sight_and_still_there():
    internal = {"retention": {"keep_every": [2, []]}, "study_version": "v", "study_trunks": {}}
    owner = {"signature": "s", "team": "mine"}
    found = tracked(new_run(**internal, owner=owner, study_variant="a", experiment_id="e"))
    visible = {key for key in found.data.tags if not key.startswith(("mlflow.", "lilm."))}
    assert visible == {"command", "owner.team", "study.variant", "experiment.id"}
    assert {name: getattr(facts_of(found), name) for name in internal} == internal
    assert found.data.tags["mlflow.source.name"] == "lightning fit"


def test_tables_load_as_tables_and_the_latest_are_kept_when_the_tag_is_full():
    run = new_run()
    run.write_table("answers-val-step-0", [{"question": "q", "score": 1}])
    client, run_id = mlflow_runs()[0], tracked(run).info.run_id
    client.log_table(run_id, {"a": [1]}, "own.json")
    table = client.load_table("1", "tables/answers-val-step-0.json", [run_id])
    assert table.to_dict("records") == [{"question": "q", "score": 1}]

    for step in range(1, 200):
        run.write_table(f"answers-val-step-{step}", [{"score": step}])
    assert "only the latest tables" in sync(run).notes[0]
    entries = json.loads(tracked(run).data.tags["mlflow.loggedArtifacts"])
    own, *paths = [entry["path"] for entry in entries]
    assert own == "own.json" and len(paths) > 100
    assert paths == [f"tables/answers-val-step-{199 - n}.json" for n in range(len(paths))]


def test_a_studys_page_follows_its_verdict_and_keeps_what_people_add():
    def note():
        return tracked(study).data.tags["mlflow.note.content"]

    study = new_run("study", command="sweep")
    assert "verdict comes" in note() and "plot.png" not in note()
    mlflow_runs()[0].set_tag(tracked(study).info.run_id, "mlflow.note.content", note() + "\nMine.")
    write_text(study.artifacts / "plot.png", "")
    write_text(study.artifacts / "verdict.md", "| a | better |\n" * 2000)
    text = note()
    assert text.startswith("| a") and text.endswith("\nMine.") and "verdict comes" not in text
    assert "plot.png" in text and "rest is in verdict.md" in text and text == note()
