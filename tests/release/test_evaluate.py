import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

from lilm_lightning.release import TrainedModel, evaluation
from lilm_lightning.release.evaluation import _stderr_per_unit
from lilm_lightning.release.harness_model import HarnessModel
from lilm_lightning.runs.run_folder import RunFolder
from tests.records import checkpoints, curve, info, mlflow_curve, mlflow_runs
from tests.release.models import DOCUMENT, untrained

TEXTS = [DOCUMENT, "naïve tea", "日本語 or not"]
PAIRS = [{"good": text, "bad": text[::-1], "start": text[:2], "rest": text[2:]} for text in TEXTS]
TASKS = {
    "pairs": {
        "output_type": "multiple_choice",
        "doc_to_target": 0,
        "doc_to_choice": "{{[good, bad]}}",
        "metric_list": [{"metric": "acc"}],
    },
    "text": {"output_type": "loglikelihood_rolling", "doc_to_target": "good"},
    "completion": {
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": "rest",
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(rows=PAIRS):
    Path("tasks").mkdir(exist_ok=True)
    data = Path(f"tasks/{len(rows)}.jsonl").resolve()
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    for name, task in TASKS.items():
        whole = {"task": name, "test_split": "test", "doc_to_text": "", **source, **task}
        Path("tasks", f"{name}.yaml").write_text(yaml.safe_dump(whole))


@pytest.fixture
def evaluate(run, command):
    write_tasks()
    return lambda tasks, *flags, code=0: command(
        "evaluate", "--ckpt_path", run, "--include_path=tasks", "--tasks", tasks, *flags, code=code
    )


@torch.no_grad()
def direct(trained, context, text):
    """In float64, from one plain forward pass."""
    ids = torch.tensor([256, *context.encode(), *text.encode()])
    chances = trained.model(ids[None, :-1])[0].double().log_softmax(-1)
    return chances.gather(1, ids[1:, None])[len(context.encode()) :].sum().item()


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def test_log_likelihoods_match_a_direct_computation():
    trained = untrained()
    pairs = [("", "alone"), ("a", "b"), ("the cat ", "sat ☕"), ("", "<|endoftext|>"), ("a", "")]
    # The harness scores a context's trailing space with the continuation.
    expected = [direct(trained, c.rstrip(), c[len(c.rstrip()) :] + text) for c, text in pairs]
    scored = HarnessModel(trained, batch_size=3).loglikelihood(requests(*pairs))
    assert [total for total, _ in scored] == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
def test_a_long_text_has_each_token_scored_once():
    trained, text = untrained(), "".join(map(chr, range(40, 115)))
    ids = torch.tensor([256, *text.encode()])
    expected = 0
    for start, end, scored in [(0, 32, 32), (32, 64, 32), (43, 75, 11)]:
        chances = trained.model(ids[None, start:end])[0].log_softmax(-1)
        expected += chances.gather(1, ids[start + 1 : end + 1, None])[-scored:].sum().item()
    model = HarnessModel(trained, batch_size=2)
    assert model.loglikelihood_rolling(requests([text], [""])) == pytest.approx([expected, 0])
    ((total, _),) = model.loglikelihood(requests((text[:64], text[64:])))
    assert total == pytest.approx(chances.gather(1, ids[44:, None])[-11:].sum().item())


def test_greedy_continuations_stop_strings_and_long_prompts(run):
    model = HarnessModel(TrainedModel.load(run), batch_size=2)
    scored = model.loglikelihood(requests(("na", "ïve"), ("na", "ïvo")))
    assert [is_greedy for _, is_greedy in scored] == [True, False]
    asked = requests(
        ("na", {"until": ["本語", "🙂"]}),
        ("n", {"until": []}),
        ("naïv", {"max_gen_toks": 2}),
        ("x" * 99 + DOCUMENT[:-1], {"max_gen_toks": 1}),
    )
    assert model.generate_until(asked) == ["ïve ☕ 日", DOCUMENT[1:], "e ", "."]


def test_an_answer_keeps_its_whole_prompt_and_may_outgrow_the_window(run):
    trained = TrainedModel.load(run)
    model, prompt = HarnessModel(trained, batch_size=2), "x" * 20 + DOCUMENT[:-2]
    lengths = []
    trained.model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].size(1)))
    assert model.generate_until(requests((prompt, {"max_gen_toks": 256}))) == [DOCUMENT[-2:]]
    assert lengths[0] == len(prompt.encode()) + 1
    assert not model.cut_documents

    asked = requests(("x" * 45 + DOCUMENT[:7], {}), ("n", {}))
    assert model.generate_until(asked) == [DOCUMENT[7:], DOCUMENT[1:]]
    assert model.long_answers.total() == 1


def test_a_model_that_rambles_gives_a_task_no_other_name(capsys):
    write_tasks()
    assert list(evaluation.Tasks(["completion"], Path("tasks")).score(untrained())) == [
        "completion"
    ]
    assert "answers outgrew" in capsys.readouterr().err


def test_a_name_never_claims_more_than_the_model_saw(run, evaluate):
    def names(tasks, *flags):
        out, err = evaluate(tasks, *flags)
        return {line.split()[0] for line in out.splitlines()[1:]}, err

    found, err = names("pairs,text,completion", "--num_fewshot=2")
    assert found == {"pairs-asked2-cut64", "completion-asked2-cut64", "text-0shot"}
    assert "pairs-asked2-cut64: 2 of 3 prompts did not fit" in err
    assert "2shot" not in (run / "metrics.jsonl").read_text()

    write_tasks([PAIRS[0], {key: text * 5 for key, text in PAIRS[0].items()} | {"start": "x" * 70}])
    found, err = names("pairs,text,completion")
    assert found == {"pairs", "text", "completion-cut64"}
    assert "1 of 2 prompts" in err


@pytest.mark.slow
def test_a_group_is_named_for_what_its_tasks_saw(evaluate):
    group = {"group": "all", "task": ["pairs"], "aggregate_metric_list": [{"metric": "acc"}]}
    Path("tasks/all.yaml").write_text(yaml.safe_dump(group))
    assert "all-asked2-cut64" in evaluate("all", "--num_fewshot=2").out
    with Path("tasks/pairs.yaml").open("a") as file:
        file.write("num_fewshot: 0\n")
    assert "all-0shot" in evaluate("all", "--num_fewshot=2").out


def test_scores_reach_the_training_run_and_mlflow(tracked_run, evaluate):
    out, err = evaluate("pairs,text,completion")
    assert [line.split()[0] for line in err.splitlines()] == ["Recorded", "MLflow:", "This"]
    trained = TrainedModel.load(tracked_run)
    nats = -sum(direct(trained, "", text) for text in TEXTS)
    right = [direct(trained, "", row["good"]) > direct(trained, "", row["bad"]) for row in PAIRS]
    expected = {
        "text/bits_per_byte": nats / len("".join(TEXTS).encode()) / math.log(2),
        "pairs/acc": np.mean(right),
        "completion/exact_match": 1 / 3,
        "completion/exact_match_stderr": 1 / 3,
    }
    client, (tracked,) = mlflow_runs()
    for name, value in expected.items():
        assert curve(tracked_run, f"eval/{name}") == {60: pytest.approx(value, abs=1e-5)}
        assert mlflow_curve(client, tracked, f"eval/{name}") == curve(tracked_run, f"eval/{name}")
        assert f"{value:.4f}" in out
    assert tracked.data.metrics["eval/text/bits_per_byte_stderr"] > 0
    assert tracked.info.status == info(tracked_run)["status"] == "FINISHED"


def test_no_evaluation_takes_the_place_of_another(run, evaluate):
    evaluate("text")
    first = (run / "metrics.jsonl").read_text()
    evaluate("text", "--batch_size=1")
    assert (run / "metrics.jsonl").read_text() == first

    evaluate("text,pairs", "--limit=2")
    evaluate("pairs", "--num_fewshot=1")
    evaluate("text", "--ckpt_path", checkpoints(run)[0])
    write_tasks(PAIRS[:1])
    assert "eval/text-v2" in evaluate("text").err
    assert list(curve(run, "eval/text/bits_per_byte")) == [60, 30]
    for name in ("text-limit2/bits_per_byte", "pairs-1shot/acc", "text-v2/bits_per_byte"):
        assert list(curve(run, f"eval/{name}")) == [60]
    assert not Path("mlflow.db").exists()
    first, second = (curve(run, f"eval/{name}/fingerprint") for name in ("text", "text-v2"))
    assert first[30] == first[60] != second[60]


def test_a_run_that_is_training_or_was_killed_takes_scores(tracked_run, evaluate):
    trainer = RunFolder(tracked_run)
    trainer.claim()
    trainer.update("RUNNING")
    assert "still training" in evaluate("pairs").err
    with trainer.metrics.path.open("a") as file:
        file.write('{"step": 61, "train/lo')
    trainer.release()
    evaluate("text")
    assert {"eval/pairs/acc", "eval/text/bits_per_byte"} < set(trainer.metrics.final())


def test_scores_outlive_a_failing_store(tracked_run, evaluate):
    Path("mlflow.db").write_text("not a database")
    assert "lightning sync" in evaluate("pairs").err
    assert curve(tracked_run, "eval/pairs/acc")


def test_the_standard_error_of_a_ratio_matches_its_spread():
    random = np.random.default_rng(0)
    sizes = random.integers(10, 200, (2000, 100))
    likelihoods = -sizes * random.normal(2, 0.3, sizes.shape)
    perplexities = np.exp(-likelihoods.sum(1) / sizes.sum(1))
    documents = list(zip(likelihoods[0], sizes[0], strict=True))
    for metric, values in (
        ("byte_perplexity", perplexities),
        ("bits_per_byte", np.log2(perplexities)),
    ):
        assert _stderr_per_unit(metric, values[0], documents) == pytest.approx(
            values.std(), rel=0.2
        )


def test_faults_are_explained_and_record_nothing(run, evaluate, monkeypatch):
    before = (run / "metrics.jsonl").read_text()
    assert "--limit is 0" in evaluate("text", "--limit=0", code=1).err
    assert "no folder elsewhere" in evaluate("text", "--include_path=elsewhere", code=1).err
    Path("tasks/3.jsonl").unlink()
    assert "3.jsonl" in evaluate("text", code=1).err
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "pip install lm-eval" in evaluate("text", code=1).err
    assert (run / "metrics.jsonl").read_text() == before


@pytest.mark.slow
def test_a_misspelt_task_gets_a_suggestion(evaluate):
    assert "Did you mean hellaswag" in evaluate("text,helaswag", code=1).err
