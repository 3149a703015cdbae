"""An export, as its receiver uses it."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.release.export.modeling_lilm import LilmForCausalLM, LilmPreTrainedConfig
from lilm_lightning.release.export.to_folder import export
from tests import (
    decoding,
    mixers,  # noqa: F401 - registers their kinds
)
from tests.release.models import DOCUMENT, untrained

OUT = Path("out")
PROMPTS = ["", "a", "a longer one ☕"]
EVERY_OPTION = {
    "layer_types": ["attention", "conv"],
    "qk_norm": True,
    "tie_embeddings": True,
    "conv_gating": True,
    "bigram_rows": 31,
    "match_length": 3,
}


def exported(trained):
    export(trained, OUT)
    model = AutoModelForCausalLM.from_pretrained(OUT, trust_remote_code=True)
    return model, AutoTokenizer.from_pretrained(OUT, trust_remote_code=True)


@pytest.mark.parametrize(
    "options", [{}, EVERY_OPTION, {"layer_types": ["conv"], "kernel_size": 1}], ids=str
)
@torch.no_grad()
def test_a_left_padded_batch_matches_our_model(options):
    trained = untrained(**options)
    model, tokenizer = exported(trained)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    prompts = [[256, *prompt.encode()] for prompt in PROMPTS]
    for logits, ids in zip(model(**batch).logits, prompts, strict=True):
        expected = trained.model(torch.tensor([ids]))[0]
        torch.testing.assert_close(logits[-len(ids) :], expected, atol=1e-4, rtol=0)

    expected = torch.tensor([decoding.greedy(trained.model, ids, 10, 257) for ids in prompts])
    greedy = {**batch, "max_new_tokens": 10, "do_sample": False}
    lengths = []
    model.model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].size(1)))
    assert model.generate(**greedy)[:, -10:].equal(expected)
    assert lengths[1:] == [1] * 9
    beams = [model.generate(**greedy, num_beams=3, use_cache=use) for use in (True, False)]
    assert torch.equal(*beams)
    assert model.generate(**batch, temperature=5.0).max() < 257

    model.save_pretrained("saved")
    assert Checkpoint.find("saved", for_init=True).weights_for(trained.model)


def test_labels_give_the_loss_and_gradients():
    trained = untrained(attn_dropout_p=0, resid_dropout_p=0)
    model, tokenizer = exported(trained)
    ids = tokenizer(["some text"], return_tensors="pt")["input_ids"]
    expected = F.cross_entropy(trained.model(ids[:, :-1]).mT, ids[:, 1:])
    model.train().activation_checkpointing_enable()
    loss = model(ids, labels=ids).loss
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    for name, parameter in trained.model.named_parameters():
        torch.testing.assert_close(model.model.get_parameter(name).grad, parameter.grad)


@torch.no_grad()
def test_a_mixers_buffers_survive_loading():
    ours, ids = untrained(layer_types=["decayed"]).model, torch.tensor([[1, 2, 3]])
    wrapped = LilmForCausalLM(LilmPreTrainedConfig(**asdict(ours.config)))
    wrapped.model.load_state_dict(ours.state_dict())
    wrapped.save_pretrained("saved")
    loaded = LilmForCausalLM.from_pretrained("saved")
    torch.testing.assert_close(loaded(ids, use_cache=False).logits, ours(ids))


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "tied"])
@torch.no_grad()
def test_the_base_model_and_the_head_give_the_logits(options):
    model, tokenizer = exported(untrained(**options))
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    hidden = model.base_model(**batch, use_cache=False).last_hidden_state
    torch.testing.assert_close(model.get_output_embeddings()(hidden), model(**batch).logits)
    assert model.num_parameters() == sum(map(torch.numel, untrained(**options).model.parameters()))


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_trl_teaches_it_a_preference(is_tied):
    import trl
    from datasets import Dataset

    model, tokenizer = exported(untrained(tie_embeddings=is_tied))
    reference = AutoModelForCausalLM.from_pretrained(OUT, trust_remote_code=True)
    pairs = Dataset.from_list([{"prompt": "Say", "chosen": " yes", "rejected": " never"}] * 8)
    settings = trl.DPOConfig(
        "logs", max_steps=4, learning_rate=1e-2, use_cpu=True, bf16=False, save_strategy="no"
    )
    trainer = trl.DPOTrainer(
        model, reference, args=settings, train_dataset=pairs, processing_class=tokenizer
    )
    assert trainer.train().training_loss < 0.6  # It starts at log 2.
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == is_tied


def test_packed_sequences_are_refused():
    model, _ = exported(untrained())
    with pytest.raises(ValueError, match="do not pack"):
        model(torch.tensor([[1, 2, 3, 4]]), position_ids=torch.tensor([[0, 1, 0, 1]]))


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_vocabulary_can_grow(is_tied):
    model, _ = exported(untrained(tie_embeddings=is_tied))
    model.resize_token_embeddings(400, mean_resizing=False)
    assert model(torch.tensor([[399]])).logits.shape == (1, 1, 400)


@pytest.mark.slow
def test_a_receiver_without_this_package_generates_and_fine_tunes(run, command):
    command("export", "--ckpt_path", run, "--out", OUT)
    script = Path(__file__).with_name("receiver.py")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    done = subprocess.run(
        [sys.executable, "-P", script, OUT], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["texts"] == [DOCUMENT] * 3
    assert report["tuned_texts"] == ["something new", "and something else"]
    assert report["losses"][-1] < report["losses"][0] / 2
    assert report["reloaded_loss"] == pytest.approx(report["tuned_loss"], abs=1e-5)
