import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest

from lilm_lightning.checkpoints.stock.architecture import Inexact
from lilm_lightning.model import LilmConfig
from lilm_lightning.release.export.stock.outlook import export_outlook
from lilm_lightning.release.export.to_folder import export
from lilm_lightning.release.export.to_gguf import export_gguf
from tests.release.families import tokenizer_of
from tests.release.runtimes import MAPPINGS, random_model
from tests.texts import tiny_experiment

GATED = {"conv_gating": True, "qk_norm": True}


@pytest.mark.parametrize(
    ("options", "in_transformers", "in_gguf"),
    [
        ({}, "as Granite", "as Granite"),
        ({"n_conv_layers": 0, "conv_gating": True}, "as Llama", "as Llama"),
        ({"n_conv_layers": 0, "qk_norm": True}, "as Qwen3", "as Qwen3"),
        ({"n_conv_layers": 0, "n_head": 12, "head_width": 64}, "config.n_head", "as Llama"),
        (GATED | {"conv_bias": False}, "as LFM2", "as LFM2"),
        (GATED, "as LFM2", "config.conv_bias"),
        ({"conv_gating": True, "conv_bias": False}, "config.conv_gating", "config.conv_gating"),
        ({"qk_norm": True, "layer_types": ["conv", "attention"]}, "qk_norm", "config.qk_norm"),
        ({"qk_norm": True, "conv_bias": False}, "config.qk_norm", "every n-th layer"),
        (MAPPINGS["qwen35"], "config.qk_norm", "as Qwen3.5"),
        ({"init": "scaled"}, "as Granite", "as Granite"),
        ({"bigram_rows": 9}, "config.bigram_rows", "config.bigram_rows"),
        ({"match_length": 2}, "config.match_length", "config.match_length"),
        ({"norm_eps": 1e-14}, "as Granite", "config.norm_eps"),
        ({"layer_types": ["conv", "mine"]}, "mixer 'mine'", "mixer 'mine'"),
        ({"feed_forward": "mine.Experts"}, "feed-forward 'mine.Experts'", "config.feed_forward"),
    ],
)
def test_the_architecture_or_the_obstacle(options, in_transformers, in_gguf):
    outlook = export_outlook(LilmConfig(**options), tokenizer_of("bytes"))
    for format, expected in (("transformers", in_transformers), ("gguf", in_gguf)):
        assert expected in outlook[format]
        assert outlook[format].startswith("yes") == expected.startswith("as ")


def test_a_setting_that_the_mapping_does_not_know_is_refused(monkeypatch):
    @dataclass
    class Later(LilmConfig):
        twist: float = 0.0

    monkeypatch.setattr("lilm_lightning.checkpoints.stock.architecture.LilmConfig", Later)
    trained = random_model()
    trained.model.config = Later(**asdict(trained.model.config))
    export_gguf(trained, Path("plain.gguf"))
    trained.model.config = replace(trained.model.config, twist=0.5)
    with pytest.raises(Inexact, match=r"gguf cannot be exact with model\.config\.twist"):
        export_gguf(trained, Path("out"))
    with pytest.raises(Inexact, match=r"transformers cannot be exact with model\.config\.twist"):
        export(trained, Path("out"), stock=True)
    assert not Path("out").exists()


def test_plan_tells_the_formats(command):
    config = tiny_experiment()
    assert "yes, as Granite's hybrid\n" in command("plan", config).out
    Path("tokenizer.json").write_text(tokenizer_of("byte-level-with-space").to_json())
    flags = [config, "--data.tokenizer=tokenizer.json", "--format=json"]
    exports = json.loads(command("plan", *flags).out)["exports"]
    assert exports["transformers"].startswith("yes")
    assert exports["gguf"].startswith("no, because of data.tokenizer")
