"""An imported model computes what transformers computes, or is refused."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lilm_lightning.checkpoints.hub.layout import to_transformers
from lilm_lightning.errors import UserError
from lilm_lightning.release import TrainedModel
from tests.published_models import TOKENS, edit_json, save_model, their_model

KINDS = ["llama", "qwen2", "qwen3", "lfm2"]
ROPE = {"rope_type": "default", "rope_theta": 50.0}
ORIGINAL = "original_max_position_embeddings"
# With that theta, a head of 8 channels has one wave that is kept, one on the ramp and two slowed.
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 3.0}
SCALING[ORIGINAL] = 32


def assert_same_logits(name):
    ours, theirs = TrainedModel.load(name, device="cpu").model, their_model(name)
    ids = torch.randint(TOKENS, (2, 48), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(ours(ids), theirs(ids).logits, rtol=0, atol=1e-4)
    return ours, theirs


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "dtype": torch.bfloat16, "vocab_size": 320},
        {"tie_word_embeddings": False, "shard": "10KB", "rope_parameters": ROPE},
        {"dtype": torch.float16, "num_key_value_heads": 2, "rms_norm_eps": 0.1, "norm_eps": 0.1},
        {"rope_parameters": ROPE | SCALING},
    ],
    ids=["tied-bf16-padded", "untied-sharded", "f16-eps", "llama3-rope"],
)
def test_logits_match_and_the_weights_map_back(kind, settings):
    folder = save_model("model", kind, **settings)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shard" in settings)
    ours, theirs = assert_same_logits(folder)
    back = dict(to_transformers(ours.state_dict().items(), ours.config, kind))
    torch.testing.assert_close(back, dict(theirs.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_spellings_of_transformers_4(kind):
    config = save_model("model", kind) / "config.json"
    old = {"rope_theta": 30, "rope_scaling": None, "torch_dtype": "float32"}
    gone = ["rope_parameters", "dtype", "layer_types", "tie_word_embeddings"]
    if kind == "lfm2":
        old |= {"full_attn_idxs": [1], "block_ff_dim": 24, "tie_embedding": True}
        gone.append("intermediate_size")
    edit_json(config, gone + ["head_dim"] * (kind == "llama"), **old)
    assert assert_same_logits("model")[0].config.rope_theta == 30


@pytest.mark.parametrize(
    ("outer", "left_out", "length"),
    [({}, "", 32), ({}, "rope_type", 32), ({}, ORIGINAL, 64), ({ORIGINAL: 20}, "", 20)],
)
def test_llama3_scaling_as_transformers_4_spelt_it(outer, left_out, length):
    scaling = {k: v for k, v in (SCALING | {"type": "llama3"}).items() if k != left_out}
    config = save_model("model") / "config.json"
    edit_json(config, ["rope_parameters"], rope_theta=50, rope_scaling=scaling, **outer)
    assert assert_same_logits("model")[0].config.rope_original_len == length


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_that_is_left_out_has_transformers_default(kind):
    folder = save_model("model", kind, **{"head_dim": 128} if kind == "qwen3" else {})
    needed = ("model_type", "vocab_size", "layer_types", "block_multiple_of")
    keys = json.loads((folder / "config.json").read_text())
    sizes = ("num_", "hidden_size", "intermediate_size")
    edit_json(folder / "config.json", [k for k in keys if not k.startswith(needed + sizes)])
    ours, theirs = assert_same_logits(folder)
    assert ours.config.max_seq_len == theirs.config.max_position_embeddings


@pytest.mark.parametrize(
    "settings",
    [
        {"block_auto_adjust_ff_dim": False, "conv_L_cache": 5},
        {"block_ffn_dim_multiplier": 1.7, "layer_types": ["full_attention", "conv"]},
    ],
)
def test_the_widths_of_lfm2(settings):
    assert_same_logits(save_model("model", "lfm2", **settings))


@pytest.mark.parametrize("kind", KINDS)
def test_published_keys_that_change_nothing_are_let_through(kind):
    idle = {
        "llama": {"architectures": ["LLaMAForCausalLM"], "pretraining_tp": 2},
        "qwen2": {"sliding_window": 4, "use_sliding_window": False, "use_mrope": False}
        | {"max_window_layers": 1, "layer_types": None},
        "qwen3": {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1},
        "lfm2": {"architectures": ["LFM2ForCausalLM"], "block_use_swiglu": True, "conv_dim": 16},
    }
    edit_json(save_model("model", kind) / "config.json", attention_dropout=0.1, **idle[kind])
    assert_same_logits("model")


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("llama", {"model_type": "mistral"}, "model_type is 'mistral'"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, 'RoPE scaling .*"linear"'),
        ("llama", {"rope_parameters": ROPE | {"rope_type": "dynamic"}}, 'RoPE scaling .*"dynamic"'),
        ("llama", {"rope_parameters": ROPE | {"rope_type": "llama3"}}, "faulty.*factor"),
        ("llama", {"rope_scaling": SCALING | {"factor": 0}}, "rope_factor is 0"),
        ("llama", {"rope_scaling": SCALING | {"high_freq_factor": 1.5}}, "rope_high_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor: 0.5"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "attention_bias.*mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act: "gelu"'),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised.*awq"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        (
            "qwen3",
            {"layer_types": None, "use_sliding_window": True, "sliding_window": 4}
            | {"max_window_layers": 1},
            "sliding window",
        ),
        (
            "qwen2",
            {"layer_types": None, "use_sliding_window": True, "sliding_window": 4}
            | {"max_window_layers": 1},
            "sliding window",
        ),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4}}, 'RoPE scaling .*"yarn"'),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("qwen3", {"is_causal": False}, "is_causal: false"),
        ("qwen3", {"rope_parameters": {"full_attention": ROPE}}, "for each kind of layer"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"hidden_size": "16"}, "model cannot be brought in"),
        ("llama", {"num_attention_heads": 0}, "model cannot be brought in"),
        ("llama", {"num_hidden_layers": 10**9}, "more than 1,024 layers"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.2.* is absent"),
        ("llama", {"num_hidden_layers": 1}, "no place for model.layers.1"),
        ("llama", {"intermediate_size": 8}, r"is \(24, 16\), and should be \(8, 16\)"),
        ("llama", {"tie_word_embeddings": True}, "head of its own"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(kind, changes, named):
    edit_json(save_model("model", kind) / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        TrainedModel.load("model")


def test_weights_as_older_tools_left_them():
    file = save_model("model", tie_word_embeddings=True) / "model.safetensors"
    expected = TrainedModel.load("model").model.state_dict()
    expected = {key: weight.clone() for key, weight in expected.items()}
    weights = {key: weight.clone() for key, weight in load_file(file).items()}
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, file)
    for name in ("model", file, "model/config.json"):
        torch.testing.assert_close(TrainedModel.load(name).model.state_dict(), expected)


def test_a_folder_that_is_not_whole_says_what_it_lacks():
    def refusal():
        with pytest.raises(UserError) as caught:
            TrainedModel.load("model")
        return str(caught.value)

    folder = save_model("model", shard="10KB")
    first, index = min(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    save_file({key: w.to(torch.int8) for key, w in load_file(first).items()}, first)
    assert "quantised weights" in refusal()
    first.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS" in refusal()
    first.unlink()
    assert f"lacks {first.name}" in refusal()
    edit_json(index, weight_map={"lm_head.weight": "../other.safetensors"})
    assert "beside its index" in refusal()
    index.rename(folder / "pytorch_model.bin")
    assert "a pickle can run code" in refusal()
    (folder / "tokenizer.json").unlink()
    assert "no tokenizer.json" in refusal()
    (folder / "config.json").write_text("{")
    assert "config.json as JSON" in refusal()
    Path("model/adapter_config.json").write_text("{}")
    assert "PEFT adapter" in refusal()


@pytest.mark.slow
def test_it_needs_no_transformers():
    save_model("model")
    # torchmetrics goes first, as it imports transformers wherever that is listed as installed.
    program = (
        "import sys, torchmetrics\n"
        "loaded = [name for name in sys.modules if name.startswith('transformers.')]\n"
        "sys.modules.update(dict.fromkeys(['transformers', *loaded]))\n"
        "from lilm_lightning.cli.main import main\n"
        "sys.exit(main(['generate', '--ckpt_path=model', '--max_new_tokens=2']))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
