"""Every command that takes a model takes an imported one."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml

from lilm_lightning.release import TrainedModel
from tests.processes import callback, lightning, start_ranks
from tests.published_models import (
    BOS,
    END_OF_TEXT,
    END_OF_TURN,
    EOS,
    TEMPLATE,
    save_model,
    their_model,
)
from tests.records import assert_agree, assert_identical, curve, info, only_run, runs
from tests.texts import TINY, random_documents, write_documents

TUNE = """\
data: {train: a.jsonl, batch_size: 4, val_fraction: 0.1}
trainer: {max_steps: 4, log_every_n_steps: 1, precision: 32-true, accelerator: cpu, logger: false}
"""
TASK = """\
task: own
dataset_path: json
dataset_kwargs: {data_files: {test: task.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list: [{metric: bits_per_byte}]
"""
SCORE = ["--data.test=text.txt", "--trainer.logger=false", "--trainer.precision=32-true"]
TEXT = "the heron stood beside the lighthouse\n"
STARTS = {
    "adds none": ({}, END_OF_TEXT),
    "adds a start": ({"adds_start": True, "eos": "</s>"}, BOS),
    "ends turns": ({"eos": "<|im_end|>"}, END_OF_TEXT),
}


@pytest.fixture(autouse=True)
def texts(isolated):
    write_documents("a.jsonl", random_documents(40, words=10))
    Path("tune.yaml").write_text(TUNE)
    Path("text.txt").write_text(TEXT)


def settings_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def ids_of(text, start):
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    return torch.tensor([[start, *tokenizer.encode(text, add_special_tokens=False)]])


@pytest.mark.parametrize(("tokenizer", "start"), STARTS.values(), ids=STARTS)
def test_test_and_generate_start_a_text_as_the_model_expects(command, tokenizer, start):
    theirs = their_model(save_model("base", tokenizer=tokenizer))
    ids = ids_of(TEXT, start)
    command("test", "--ckpt_path=base", *SCORE)
    # Naming the model's own tokenizer changes nothing.
    command("test", "--model.init_from=base", "--data.tokenizer=base/tokenizer.json", *SCORE)
    loss = F.cross_entropy(theirs(ids).logits[0, :-1], ids[0, 1:]).item()
    for run in runs("base-test"):
        assert curve(run, "test/loss") == pytest.approx({0: loss}, abs=1e-5)
    assert len(runs("base-test")) == 2

    flags = [f"--prompt={TEXT}", "--temperature=0", "--max_new_tokens=8"]
    written = theirs.generate(ids, do_sample=False, max_new_tokens=8)[0, ids.size(1) :]
    expected = transformers.AutoTokenizer.from_pretrained("base").decode(written, True)
    assert command("generate", "--ckpt_path=base", *flags).out == expected.rstrip("\ufffd")


@pytest.mark.parametrize("kind", ["llama", "qwen3", "lfm2"])
def test_both_ways_to_fit_are_one_experiment_with_the_defaults_of_a_fine_tune(command, kind):
    save_model("base", kind, vocab_size=272)
    command("fit", "--config=tune.yaml", "--ckpt_path=base")
    command("fit", "--config=tune.yaml", "--model.init_from=base")
    one, other = runs("tune")
    assert_identical(one, other)
    assert info(one)["tags"]["experiment.id"] == info(other)["tags"]["experiment.id"]
    # They hold through a second fine-tune.
    command("fit", "--config=tune.yaml", "--model.init_from=tune", "--name=again")
    for settings in map(settings_of, (one, only_run("again"))):
        config = settings["model"]["config"]
        assert (config["attn_dropout_p"], config["resid_dropout_p"]) == (0, 0)
        assert (config["max_seq_len"], settings["data"]["seq_len"]) == (64, 64)
        assert (config["vocab_size"], settings["data"]["tokenizer"]) == (272, "base")
        assert settings["model"]["optimizer"]["init_args"]["lr"] == 5e-5


def test_a_fit_starts_from_the_weights_and_exports_them(command):
    theirs = their_model(save_model("base", "qwen3"))
    command("fit", "--config=tune.yaml", "--ckpt_path=base", "--model.optimizer.lr=0")
    ids = ids_of(TEXT, END_OF_TEXT)
    for name in ("tune", "base"):
        command("export", f"--ckpt_path={name}", f"--out={name}-out")
        back = transformers.AutoModelForCausalLM.from_pretrained(
            f"{name}-out", trust_remote_code=True
        )
        torch.testing.assert_close(back(ids).logits, theirs(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "model: {config: {use_native_gqa: true}}\n"])
def test_a_run_outlives_its_model_and_restarts_from_it(command, more):
    save_model("base", tokenizer=STARTS["adds a start"][0])
    Path("tune.yaml").write_text(f"{TUNE}{more}checkpoint_every: 2\n")
    command("fit", "--config=tune.yaml", "--ckpt_path=base", "--name=whole")

    def killed(step, ckpt_path):
        stop = callback("Signal", step=step, name="SIGKILL")
        lightning("fit", "--config=tune.yaml", f"--ckpt_path={ckpt_path}", stop, code=-9)

    killed(1, "base")
    stop = callback("Signal", step=3, name="SIGTERM").replace("+=", "=")
    lightning("fit", "--config=tune.yaml", "--ckpt_path=last", stop, code=143)
    shutil.rmtree("base")
    done = command("fit", "--config=tune.yaml", "--ckpt_path=last", "--trainer.callbacks=[]")
    assert "Continuing" in done.err
    assert_identical(runs("tune")[-1], only_run("whole"))
    command("test", "--ckpt_path=tune", *SCORE)
    command("generate", "--ckpt_path=tune", "--max_new_tokens=2")


@pytest.mark.slow
def test_stages_under_fsdp(command):
    save_model("base", "lfm2", shard="10KB", dtype=torch.bfloat16)
    Path("tune.yaml").write_text(
        TUNE.replace("max_steps: 4, ", "")
        + "stages: {short: {steps: 2, data.seq_len: 16}, long: {steps: 2, data.seq_len: 64}}\n"
    )
    flags = ["--config=tune.yaml", "--ckpt_path=base"]
    command("fit", *flags, "--name=alone")
    for rank in start_ranks("fit", "fsdp", 2, *flags):
        rank.wait()
    assert_agree(only_run("tune"), only_run("alone"), 1e-4)


def test_settings_that_do_not_suit_it_are_refused(command):
    save_model("base")

    def refusal(*flags):
        return command("fit", "--config=tune.yaml", "--ckpt_path=base", *flags, code=1).err

    assert "n_layer: 2 there, 3 here" in refusal("--model.config.n_layer=3")
    assert "tokenizer differs" in refusal("--data.tokenizer=bytes")
    assert "max_seq_len is 64" in refusal("--data.seq_len=128")
    assert "both give weights" in refusal("--model.init_from=other")
    assert "no steps" in command("inspect", "--ckpt_path=base", "--step=1", code=1).err
    assert "--average 2 needs" in command("generate", "--ckpt_path=base", "--average=2", code=1).err


def test_plan_needs_no_weights(command):
    parameters = their_model(save_model("base", "qwen3")).num_parameters()
    Path("base/model.safetensors").unlink()
    cost = command("plan", "--config=tune.yaml", "--ckpt_path=base", "--format=json").out
    assert json.loads(cost)["parameters"]["total"] == parameters


def test_plan_counts_the_control_tokens_that_it_will_gain(command):
    parameters = their_model(save_model("base")).num_parameters()
    Path("turns.jinja").write_text(TEMPLATE.replace("im_", "turn_"))
    Path("chats.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 9)
    chat = [
        "--data.train=chats.jsonl",
        "--data.val=chats.jsonl",
        "--data.chat_template=turns.jinja",
    ]
    cost = command("plan", "--config=tune.yaml", "--ckpt_path=base", *chat, "--format=json").out
    assert json.loads(cost)["parameters"]["total"] == parameters + 2 * 2 * 16


def test_a_bare_name_means_the_run_where_there_is_a_folder_too(command):
    save_model("tune")
    command("fit", "--config=tune.yaml", "--model.init_from=tune")
    assert "already complete" in command("fit", "--ckpt_path=tune").out
    assert "step 0" in command("export", "--ckpt_path=./tune", "--out=out").out


def compared(command, *arguments):
    rows = csv.DictReader(command("compare", *arguments, "--format=csv").out.splitlines())
    return {row["variant"]: float(row["mean"]) for row in rows}


def test_it_is_a_baseline_in_compare(command):
    save_model("base")
    command("fit", "--config=tune.yaml", "--ckpt_path=base")
    for name in ("base", "tune"):
        command("test", f"--ckpt_path={name}", *SCORE)
    command("validate", "--config=tune.yaml", "--ckpt_path=base")
    for metric, names in ("test", ("base-test", "tune-test")), ("val", ("base-validate", "tune")):
        losses = {name: [*curve(only_run(name), f"{metric}/loss").values()][-1] for name in names}
        assert compared(command, *names) == pytest.approx(losses)
    table = command("compare", "base-test", "tune-test", "--format=csv").out.splitlines()
    costs = [(row["tokens"], row["flops"]) for row in csv.DictReader(table)]
    flops = curve(only_run("tune"), "train/flops")[4]
    assert costs == [("", ""), (str(4 * 4 * 64), f"{flops:.0f}")]


@pytest.mark.slow
def test_its_benchmark_scores_get_one_run(command, store):
    theirs = their_model(save_model("base"))
    command("fit", "--config=tune.yaml", "--ckpt_path=base")
    write_documents("task.jsonl", [TEXT])
    Path("tasks").mkdir()
    Path("tasks/own.yaml").write_text(TASK)
    for name in ("base", "base", "tune"):
        command("evaluate", f"--ckpt_path={name}", "--tasks=own", "--include_path=tasks")
    assert len(runs("base-evaluate")) == 1
    ids = ids_of(TEXT, END_OF_TEXT)
    bits = F.cross_entropy(theirs(ids).logits[0, :-1], ids[0, 1:]).item() / math.log(2)
    scores = compared(command, "base-evaluate", "tune", "--metric=eval/own/bits_per_byte")
    assert scores["base-evaluate"] == pytest.approx(bits, abs=1e-4)
    assert scores["tune"] != scores["base-evaluate"]


@pytest.mark.slow
def test_a_study_of_models_to_start_from(command, store):
    save_model("base"), save_model("other", "lfm2")
    variants = {name: {"model.init_from": name} for name in ("base", "other")}
    study = {"base": "tune.yaml", "seeds": [0], "variants": variants}
    Path("starts.yaml").write_text(json.dumps(study))
    lightning("sweep", "--config=starts.yaml")
    command("fit", "--config=tune.yaml", "--ckpt_path=other")
    alone = curve(only_run("tune"), "val/loss")[4]
    scores = compared(command, "starts")
    assert scores["other"] == pytest.approx(alone)
    assert scores["base"] != pytest.approx(alone)


@pytest.mark.parametrize(
    ("shape", "tokenizer"),
    [
        ("n_conv_layers: 0, tie_embeddings: true", "bytes"),
        ("n_conv_layers: 0, qk_norm: true, head_width: 6", "bpe:280"),
        ("n_conv_layers: 1, qk_norm: true, conv_gating: true, conv_bias: false", "bpe:280"),
    ],
    ids=["llama", "qwen3", "lfm2"],
)
def test_our_own_export_comes_back_with_its_history(command, shape, tokenizer):
    Path("tiny.yaml").write_text(TINY.replace("n_conv_layers: 1", shape))
    command("fit", "--config=tiny.yaml", f"--data.tokenizer={tokenizer}")
    command("export", "--ckpt_path=tiny", "--format=transformers", "--out=out", "--skip_check")
    flags = ["--ckpt_path=out", "--data.seq_len=16"]
    assert "does not say" not in command("validate", "--config=tune.yaml", *flags).err
    for key in ("val/loss", "val/tokens"):
        expected = curve(only_run("tiny"), key)[6]
        assert curve(only_run("out-validate"), key) == pytest.approx({0: expected}, abs=1e-5)


def test_an_export_of_it_starts_and_stops_alike(command):
    tokenizer = {"adds_start": True, "eos": "</s>"}
    save_model("base", tokenizer=tokenizer, eos_token_id=[EOS, END_OF_TURN])
    command("export", "--ckpt_path=base", "--format=transformers", "--out=out")
    first, back = (TrainedModel.load(name) for name in ("base", "out"))
    assert first.tokenizer.stop_ids == back.tokenizer.stop_ids == (EOS, END_OF_TURN, BOS)
    assert first.tokenizer.closing_token == back.tokenizer.closing_token == "</s>"
    torch.testing.assert_close(back.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    assert (theirs.encode("a")[0], theirs.eos_token_id) == (BOS, EOS)
    assert theirs.pad_token_id not in first.tokenizer.stop_ids


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("has_template", [True, False])
def test_it_learns_from_conversations_and_chats(command, kind, has_template):
    tokenizer = {"template": TEMPLATE, "eos": "<|im_end|>"} if has_template else {}
    theirs = their_model(save_model("base", kind, tokenizer=tokenizer, vocab_size=272))
    chats = [
        [{"role": "user", "content": f"{n}+1?"}, {"role": "assistant", "content": str(n + 1)}]
        for n in range(12)
    ]
    for name, part in ("train", chats[3:]), ("val", chats[:3]):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in part))
    flags = ["--config=tune.yaml", "--data.train=train.jsonl", "--data.val=val.jsonl"]
    command("validate", *flags, "--ckpt_path=base")
    encoder, losses = transformers.AutoTokenizer.from_pretrained("base"), []
    for chat in chats[:3]:
        ids = torch.tensor(encoder.apply_chat_template(chat, chat_template=TEMPLATE)["input_ids"])
        # The answer is one digit and the end of its turn, and a line break follows.
        losses.append(F.cross_entropy(theirs(ids[None]).logits[0, -4:-2], ids[-3:-1]).item())
    before = curve(only_run("base-validate"), "val/loss")[0]
    assert before == pytest.approx(sum(losses) / 3, abs=1e-5)

    command("fit", *flags, "--ckpt_path=base", "--model.optimizer.lr=0.02")
    assert curve(only_run("tune"), "val/loss")[4] < before
    for name in ("tune", "base") if has_template else ("tune",):
        command("chat", f"--ckpt_path={name}", "--prompt=1+1?", "--max_new_tokens=2")
        assert TrainedModel.load(name).tokenizer.stop_ids == (END_OF_TURN, END_OF_TEXT)
