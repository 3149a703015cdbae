"""Changing one source of a list, as `data.train.NAME.OPTION`."""

import pytest

from lilm_lightning.config.arguments import CommandLine
from lilm_lightning.config.layers import merge
from lilm_lightning.config.parser import parse
from lilm_lightning.config.stage_settings import timeline_stages
from lilm_lightning.errors import UserError
from lilm_lightning.studies.sweep.labels import label

WEB, CODE = {"path": "data/web.txt", "weight": 3}, {"path": "src/", "name": "py.3", "weight": 1}
MIXTURE = {"data": {"train": [WEB, CODE], "val": ["a/news.txt", "b/news.txt"], "test": "quiz.txt"}}


def parsed(*flags, base=MIXTURE):
    line = CommandLine(flags)
    return parse([base, *line.layers], flags=line.flags)


def weights(settings):
    stages = timeline_stages(settings)
    return [{name: source.weight for name, source in stage.train.items()} for stage in stages]


@pytest.mark.parametrize(
    ("flags", "spelt_out"),
    [
        ("train.web.weight=1e-3", {"train": [WEB | {"weight": 0.001}, CODE]}),
        ("train.py.3.max_tokens=500", {"train": [WEB, CODE | {"max_tokens": 500}]}),
        ("train.web.separator=---", {"train": [WEB | {"separator": "---"}, CODE]}),
        ("train.web.revision=007", {"train": [WEB | {"revision": "007"}, CODE]}),
        (
            "train.web.path=new.txt train.web.weight=2",
            {"train": [{"path": "new.txt", "name": "web", "weight": 2}, CODE]},
        ),
        (
            "val.news-2.column=body",
            {"val": ["a/news.txt", {"path": "b/news.txt", "column": "body"}]},
        ),
        ("test.quiz.max_tokens=9", {"test": {"path": "quiz.txt", "max_tokens": 9}}),
    ],
)
def test_a_flag_gives_the_settings_of_the_list_spelt_out(flags, spelt_out):
    expected = parse([MIXTURE, {"data": spelt_out}])
    assert parsed(*(f"--data.{flag}" for flag in flags.split())) == expected != parsed()


def test_a_file_may_nest_the_name_and_no_layer_is_changed():
    merged = merge([MIXTURE, {"data": {"train": {"web": {"weight": 5}}}}])
    assert merged["data"]["train"] == [WEB | {"weight": 5}, CODE] and WEB["weight"] == 3


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data.train.wbe.weight=1", r"no source named wbe\.\nIts sources are web, py\.3\."),
        (
            "--data.train.web.wieght=1",
            r"no setting data\.train\.web\.wieght\.\nDid you mean weight",
        ),
        ("--data.train.weight=1", r"Name one \(web, py\.3\), as in data\.train\.NAME"),
        ("--data.train.web.weight=much", "does not fit"),
        ("--stages={a: {steps: 1, data.train.x.weight: 1}}", r"stages\.a: .* no source named x"),
    ],
)
def test_a_wrong_name_option_or_value_is_refused(flag, message):
    with pytest.raises(UserError, match=message):
        parsed(flag)


def test_a_stage_changes_its_own_sources_or_else_those_of_the_stage_before():
    anneal = [{"stage": "main", "weight": 4}, {"path": "maths.txt", "weight": 1}]
    stages = {
        "main": {"steps": 1},
        "more": {"steps": 1, "data.train.web.weight": 7},
        "anneal": {"steps": 1, "data.train": anneal},
        "end": {"steps": 1, "data.train.maths.weight": 5},
    }
    flags = ["--stages.anneal.data.train.main.weight=8", "--stages.more.data.train.py.3.weight=2"]
    settings = parsed(*flags, base=MIXTURE | {"stages": stages})
    assert weights(settings) == [
        {"web": 3, "py.3": 1},
        {"web": 7, "py.3": 2},
        {"web": 6, "py.3": 2, "maths": 1},
        {"web": 6, "py.3": 2, "maths": 5},
    ]
    # A sweep merges twice, and a resume reads the record.
    again = merge([MIXTURE, {"stages": stages}, *CommandLine(flags).layers])
    assert parse([again]) == settings == parse([settings.as_dict()])


def test_a_flag_that_the_first_stage_would_overrule_is_refused():
    stages = {"stages": {"main": {"steps": 1, "data.train": [WEB, CODE]}}}
    with pytest.raises(UserError, match=r"Give --stages\.main\.data\.train\.web\.weight"):
        parsed("--data.train.web.weight=1", base=MIXTURE | stages)
    with pytest.raises(UserError, match=r"use stages\.STAGE\.data\.train\.web\.weight"):
        parsed("--data.train.web.weight=1", base=stages)


def test_a_label_keeps_the_name_of_the_source():
    keys = ["data.train.web.weight", "stages.end.data.train.code.weight", "data.val.max_tokens"]
    assert label(dict.fromkeys(keys, 2)) == "web.weight=2, end.code.weight=2, max_tokens=2"
