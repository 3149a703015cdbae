import json
from pathlib import Path

from lilm_lightning.runs.facts import RunFacts

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_tags_of_stored_runs_come_back_unchanged():
    stored = [json.loads(path.read_text())["tags"] for path in FIXTURES.rglob("run.json")]
    assert stored
    for tags in stored:
        facts = RunFacts.from_tags(tags)
        assert facts.to_tags() == tags
        assert not [tag for tag in facts.labels if tag.startswith(("data.", "model.", "study"))]


def test_facts_have_the_documented_tags():
    facts = RunFacts(
        size=12,
        tokenizer_fingerprint="abc",
        epochs={"fingerprint": 1.5},
        fingerprints={"train": {"web": "f1"}},
        skips=[[10, 2]],
        upload_checkpoints=False,
        resumes={"1": {"step": 3}},
        study_trunks={},
        labels={"team": "a"},
    )
    assert facts.to_tags() == {
        "size": "12",
        "data.tokenizer.fingerprint": "abc",
        "data.epochs.fingerprint": "1.5",
        "data.train.fingerprint": '{"web": "f1"}',
        "data.skips": "[[10, 2]]",
        "upload_checkpoints": "false",
        "resume.1": '{"step": 3}',
        "study.trunks": "{}",
        "team": "a",
    }
    assert RunFacts.from_tags(facts.to_tags()) == facts


def test_a_users_tag_with_one_of_our_names_stays_as_typed():
    tags = {"size": "large", "retention": "a year", "tokens_per_parameter": "20.0"}
    assert RunFacts.from_tags(tags) == RunFacts(labels=tags)
