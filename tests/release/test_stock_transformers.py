import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lilm_lightning.checkpoints.stock import transformers_form
from lilm_lightning.data.tokens.chat_setup import for_chat
from lilm_lightning.errors import UserError
from lilm_lightning.release import Sampling, TrainedModel, generate
from lilm_lightning.release.export.self_check import Agreement, own_logits
from lilm_lightning.release.export.to_folder import export
from tests.release import runtimes
from tests.release.families import FAMILIES, tokenizer_of
from tests.release.runtimes import MAPPINGS, ODD_SHAPES, enlarged, random_model, trained_model

IDS = [256, *runtimes.UNSEEN_TEXT[:127].encode()]
SHAPES = {name: shape for name, shape in ODD_SHAPES.items() if "delta" not in name}
SHAPES["gated with a bias"] = MAPPINGS["lfm2"] | {"conv_bias": True}


def loaded(trained, dtype="f32"):
    export(trained, Path(dtype), dtype, stock=True)
    assert not list(Path(dtype).glob("*.py"))
    model, report = AutoModelForCausalLM.from_pretrained(dtype, output_loading_info=True)
    assert not any(report.values())
    return model


@torch.no_grad()
def agreement(trained, model):
    return Agreement.between(own_logits(trained, IDS), model(torch.tensor([IDS])).logits[0].float())


def assert_same_greedy_text(trained, model):
    """As a left-padded batch, and with the cache."""
    prompts, tokenizer = ["def wrap(", "a"], AutoTokenizer.from_pretrained("f32")
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    new = model.generate(**batch, do_sample=False, max_new_tokens=12)[:, batch.input_ids.size(1) :]
    theirs = [trained.tokenizer.decode(row).strip("\ufffd") for row in new.tolist()]
    ours = generate(trained, prompts, 12, Sampling(temperature=0))
    assert theirs == [text.strip("\ufffd") for text in ours]


@pytest.mark.parametrize("mapping", [name for name in MAPPINGS if name != "qwen35"])
def test_a_stock_class_computes_the_trained_model(mapping):
    trained = trained_model(mapping)
    model = loaded(trained)
    assert model.config.model_type.removesuffix("moehybrid") == mapping
    assert agreement(trained, model).largest_error < 1e-4
    assert_same_greedy_text(trained, model)
    rounded = loaded(trained, "bf16")
    assert rounded.dtype == torch.bfloat16
    assert agreement(trained, rounded).mean_kl < 1e-3


@pytest.mark.parametrize("mapping", ["llama", "qwen3", "lfm2"])
def test_a_chat_model_comes_back_in(mapping):
    trained = random_model(for_chat(tokenizer_of("byte-level")), **MAPPINGS[mapping])
    assert "and a conversation" in export(trained, Path("out"), stock=True, check=True)[-1]
    stops = json.loads(Path("out/generation_config.json").read_text())["eos_token_id"]
    back = TrainedModel.load("./out", device="cpu")
    assert stops == list(trained.tokenizer.stop_ids) == list(back.tokenizer.stop_ids)
    torch.testing.assert_close(own_logits(back, IDS), own_logits(trained, IDS))


@pytest.mark.parametrize("shape", SHAPES)
def test_odd_shapes_are_exact_too(shape):
    trained = random_model(**SHAPES[shape])
    model = loaded(trained)
    assert agreement(trained, model).largest_error < 1e-4
    assert_same_greedy_text(trained, model)


@pytest.mark.parametrize(("stream", "conv"), [(1e-2, 1), (50, 30), (2e4, 1e3)])
def test_the_constants_hold_at_any_scale(stream, conv):
    trained = enlarged(trained_model("granite"), stream, conv)
    model = loaded(trained)
    assert agreement(trained, model).largest_error < 1e-4
    assert agreement(trained, loaded(trained, "bf16")).mean_kl < 1e-3
    is_warned = "overflow float16" in Path("f32/README.md").read_text()
    assert (agreement(trained, model.half()).mean_kl < 1e-3) != is_warned


def test_fine_tuning_leaves_the_filler_idle():
    trained = trained_model("granite")
    model, batch = loaded(trained).train(), torch.tensor([IDS])
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    for _ in range(8):
        losses.append(model(batch, labels=batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses == sorted(losses, reverse=True)
    mixer = model.model.layers[0].mamba
    z, x, spare, scan = mixer.in_proj.weight.split([128, 64, 64, 32 + mixer.num_heads])
    assert not x.equal(torch.eye(64))
    assert not any(part.any() for part in (spare, scan, mixer.out_proj.weight[:, 64:]))
    # Even inputs as large as the norm allows change the gate of 1024 by under a thousandth.
    assert z.norm(dim=1).max() * 8 * model.model.layers[0].input_layernorm.weight.max() < 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("stock", [False, True])
def test_every_tokenizer_passes_the_check(family, stock):
    trained = random_model(tokenizer_of(family), vocab_size=tokenizer_of(family).vocab_size)
    lines = export(trained, Path("out"), stock=stock, check=True)
    assert lines[-1].startswith("Checked in transformers")
    config = json.loads(Path("out/config.json").read_text())
    assert not stock or config["pad_token_id"] < config["vocab_size"]


def test_a_folder_that_computes_another_model_is_not_kept(monkeypatch):
    monkeypatch.setattr(transformers_form, "_GATE", -1.0)
    with pytest.raises(UserError, match="computes another model"):
        export(random_model(**MAPPINGS["granite"]), Path("out"), stock=True, check=True)
    assert not Path("out").exists()


@pytest.mark.parametrize("format", ["lilm", "transformers"])
def test_the_command_rounds_and_checks(run, command, format):
    flags = ["--out=out", f"--format={format}", "--dtype=bf16"]
    assert "mean KL" in command("export", "--ckpt_path", run, *flags).out
    card = Path("out/README.md").read_text()
    assert ("trust_remote_code" in card) == (format == "lilm")
    assert ("of them filler" in card) == (format == "transformers")
