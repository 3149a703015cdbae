"""The three objectives' losses and gradients, against the plain formulas and against TRL."""

import copy
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
import torch.nn.functional as F

from lilm_lightning import LilmDataModule, LilmModel, LilmModule
from lilm_lightning.data.tokens.chat_format import format_of
from lilm_lightning.data.tokens.chat_setup import for_chat
from lilm_lightning.objectives import DPO, GRPO, Distill, chunked_loss, rollouts, shared_prompts
from lilm_lightning.optim import Cosine
from lilm_lightning.release import TrainedModel
from tests.chats import turns
from tests.published_models import (
    END_OF_TURN,
    START_OF_TURN,
    TEMPLATE,
    TOKENS,
    save_model,
    their_model,
)
from tests.records import curve, info, only_run
from tests.scorers import capitals, write_rows
from tests.teaching import objective, pairs, teaching_experiment, train_teacher
from tests.training.test_diagnostics import Curves
from tests.training.test_module import CONFIG, trainer

SGD = partial(torch.optim.SGD, lr=0.5)
CHAT = replace(CONFIG, vocab_size=258, max_seq_len=64)


def data_of(source, **settings):
    usual = {"val_fraction": 0, "seq_len": 48, "batch_size": 5, "micro_batch_size": 2}
    return LilmDataModule(source, chat_template="plain.jinja", **usual | settings)


def fit(objective, data, steps, config=CHAT):
    """Give the model before each step and after the last, and the curves."""
    module, logger = LilmModule(config, SGD, Cosine(0, 1), objective=objective), Curves()
    models = [copy.deepcopy(module.model)]

    def keep(*_):
        models.append(copy.deepcopy(module.model))
        return LilmModule.on_train_batch_end(module)

    module.on_train_batch_end = keep
    trainer(max_steps=steps, logger=logger, log_every_n_steps=1).fit(module, data)
    return models, logger.by_key


def assert_step_follows(before, loss, after):
    loss.backward()
    SGD(before.parameters()).step()
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=1e-4, atol=2e-6)


def answer_log_probs(model, prompt, answer, temperature=1.0):
    """Of one sequence alone."""
    logits = model(torch.tensor([prompt + answer[:-1]]))[0, len(prompt) - 1 :] / temperature
    return logits.log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.parametrize("temperature", [1.0, 2.0])
@pytest.mark.parametrize("source", ["b.jsonl", "capitals.jsonl"])
def test_distill_is_the_divergence_from_the_teacher_in_any_chunks(source, temperature, monkeypatch):
    train_teacher(teaching_experiment()[0], "--data.seq_len=48")
    monkeypatch.setattr(chunked_loss, "CPU_CHUNK_LOGITS", 258 * 8)
    data = data_of(source)
    (before, after), curves = fit(Distill("teacher", temperature), data, 1)
    batch, teacher = data.train_batch(0), TrainedModel.load("teacher", device="cpu").model
    inputs, targets, documents = batch["inputs"], batch["targets"], batch.get("documents")
    # The teacher lacks <|end|>, which is 257: it reads a line break there, and cannot teach it.
    logits = teacher(inputs.where(inputs < 257, ord("\n")), documents=documents).detach()
    wanted = F.pad((logits / temperature).softmax(-1), (0, 1))
    wanted[targets == 257] = F.one_hot(torch.tensor(257)).float()
    assert (targets == 257).any() == (source == "capitals.jsonl")
    student = (before(inputs, documents=documents) / temperature).log_softmax(-1)
    loss = F.kl_div(student[targets >= 0], wanted[targets >= 0], reduction="batchmean")
    assert curves["train/loss"][1] == pytest.approx(loss.item() * temperature**2, rel=1e-4)
    assert_step_follows(before, loss * temperature**2, after)


def test_distill_holds_no_more_logits_than_a_chunk(monkeypatch):
    train_teacher(teaching_experiment()[0], "--data.seq_len=48")
    monkeypatch.setattr(chunked_loss, "CPU_CHUNK_LOGITS", 258 * 16)
    with torch.profiler.profile(record_shapes=True) as profile:
        fit(Distill("teacher"), data_of("b.jsonl", micro_batch_size=None), 1)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    wide = [s for s in shapes if len(s) > 1 and s[-1] in (257, 258) and isinstance(s[0], int)]
    assert max(torch.Size(shape[:-1]).numel() for shape in wide) <= max(16, CHAT.n_embd) < 5 * 48


def test_another_tokenizer_is_refused_by_name_before_the_first_stage(command):
    flags = teaching_experiment()
    train_teacher(*flags, "--data.tokenizer=bpe:280")
    later = objective("Distill", "stages.two.model.objective", teacher="teacher")
    err = command("fit", *flags, "--stages.one.steps=2", "--stages.two.steps=2", later, code=1).err
    assert "another tokenizer" in err and "bpe:280" in err and not Path("runs/tiny").exists()
    taught = objective("Distill", teacher="teacher")
    assert (
        "another tokenizer"
        in command("fit", *flags, taught, "--data.tokenizer=bpe:281", code=1).err
    )
    # The teacher has a chat token that the student lacks.
    command("fit", flags[0], taught, "--data.tokenizer=bpe:280")


@pytest.mark.parametrize("normalize_length", [False, True])
def test_dpo_on_packed_pairs_is_the_formula_on_each_alone(normalize_length):
    teaching_experiment()
    rows = pairs(15)
    data = data_of(write_rows("few.jsonl", rows), batch_size=6)
    with_dropout = replace(CHAT, attn_dropout_p=0.3, resid_dropout_p=0.3)
    models, curves = fit(DPO(0.7, normalize_length), data, 2, with_dropout)
    reference, before, after = (model.eval() for model in models)
    assert data.plan.segments[0].cursors[0].windows == 6  # So each step has every pair.
    margins = []
    for row in rows:
        ratios = []
        for side in "chosen", "rejected":
            ids = format_of(data.tokenizer).prompt_and_answer(turns(row["prompt"], row[side]))
            ratio = answer_log_probs(before, *ids) - answer_log_probs(reference, *ids).detach()
            ratios.append(ratio.mean() if normalize_length else ratio.sum())
        margins.append(0.7 * (ratios[0] - ratios[1]))
    margins = torch.stack(margins)
    assert curves["train/margin"] == {1: 0, 2: pytest.approx(margins.mean().item(), abs=1e-5)}
    assert curves["train/pair_accuracy"][2] == pytest.approx((margins > 0).float().mean().item())
    assert_step_follows(before, -F.logsigmoid(margins).mean(), after)


@pytest.mark.slow
@pytest.mark.parametrize("loss_type", ["sigmoid", "sigmoid_norm"])
def test_dpo_has_the_loss_and_the_gradients_of_trl(loss_type, command):
    import transformers
    import trl
    from datasets import Dataset

    # TRL would also score a line break after the token that ends an answer.
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    save_model(
        "base", tokenizer={"template": template, "eos": "<|im_end|>"}, max_position_embeddings=128
    )
    rows = [
        {"prompt": turns(row["prompt"])}
        | {side: turns("", row[side])[1:] for side in ("chosen", "rejected")}
        for row in pairs(6)
    ]
    sgd = "{class_path: torch.optim.SGD, init_args: {lr: 0.1}}"
    command(
        *("fit", "--model.init_from=base", f"--data.train={write_rows('pairs.jsonl', rows)}"),
        *("--data.val_fraction=0", "--data.seq_len=128", "--data.batch_size=6", "--name=ours"),
        *(f"--model.optimizer={sgd}", "--model.schedule={class_path: WarmupStableDecay}"),
        *("--model.schedule.warmup_steps=0", "--model.schedule.decay_fraction=0"),
        *("--trainer.max_steps=2", "--trainer.gradient_clip_val=0", "--trainer.precision=32-true"),
        *("--trainer.log_every_n_steps=1", "--trainer.logger=false"),
        objective("DPO", beta=0.3, normalize_length=loss_type == "sigmoid_norm"),
    )
    command("export", "--ckpt_path=ours", "--out=ours-out", "--format=transformers", "--dtype=f32")
    plain = {"bf16": False, "use_cpu": True, "save_strategy": "no", "report_to": "none"}
    steps = {"max_steps": 2, "per_device_train_batch_size": 6, "logging_steps": 1}
    update = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    theirs = trl.DPOTrainer(
        their_model("base"),
        their_model("base"),
        trl.DPOConfig(
            "logs", beta=0.3, loss_type=loss_type, max_grad_norm=0, **plain, **steps, **update
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained("base"),
    )
    theirs.train()
    losses = {step: entry["loss"] for step, entry in enumerate(theirs.state.log_history[:2], 1)}
    assert curve(only_run("ours")) == pytest.approx(losses, abs=1e-4) and losses[2] < 0.6
    # Under plain SGD, how far the weights have moved is the sum of the gradients.
    start, ours = their_model("base").state_dict(), their_model("ours-out").state_dict()
    for name, weight in theirs.model.state_dict().items():
        moved = (weight - start[name]).norm()
        assert moved > 0 and (ours[name] - weight).norm() < 1e-4 * moved + 1e-6, name


@pytest.mark.parametrize(("temperature", "beta"), [(1.0, 0.0), (0.7, 0.2)])
def test_grpo_is_the_policy_gradient_of_its_samples(temperature, beta, monkeypatch):
    teaching_experiment()
    drawn, sample = [], rollouts.sample
    monkeypatch.setattr(rollouts, "sample", lambda *a: drawn.append(sample(*a)) or drawn[-1])
    grpo = GRPO("rewards.noted", 4, max_new_tokens=2, temperature=temperature, beta=beta)
    (reference, before, after), curves = fit(grpo, data_of("capitals.jsonl", batch_size=12), 2)
    noted = [json.loads(line) for line in Path("noted.jsonl").read_text().splitlines()][48:]
    rewards = [len(answer.encode()) for answer, _, _ in noted]
    groups = [rewards[n : n + 4] for n in range(0, 48, 4)]
    total = 0
    for number, (prompt, tokens, _) in enumerate(drawn[1]):
        _, record, expected = noted[number]
        assert record == capitals(120)[record["number"]] and expected == record["completion"]
        assert bytes(prompt.ids[:-1]).decode() == record["prompt"]
        group = groups[number // 4]
        advantage = (rewards[number] - fmean(group)) / (stdev(group) + 1e-4)
        log_probs = answer_log_probs(before, prompt.ids, tokens, temperature)
        gap = answer_log_probs(reference, prompt.ids, tokens, temperature).detach() - log_probs
        total += (beta * (gap.exp() - gap - 1) - advantage * log_probs).sum()
    assert curves["train/reward"][2] == pytest.approx(fmean(rewards))
    assert curves["train/equal_groups"][2] == pytest.approx(fmean(len(set(g)) == 1 for g in groups))
    assert curves["train/unended_answers"][2] == pytest.approx(
        fmean(each.tokens[-1] < 256 for each in drawn[1])
    )
    assert [each.tokens for each in drawn[0]] != [each.tokens for each in drawn[1]]
    assert_step_follows(before, total / sum(len(each.tokens) for each in drawn[1]), after)


def test_equal_rewards_change_nothing():
    teaching_experiment()
    (before, after), curves = fit(GRPO("rewards.flat", 2, 3), data_of("prompts.jsonl"), 1)
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert curves["train/equal_groups"] == {1: 1} and curves["train/tokens"] == {1: 0}


def test_a_reward_that_raises_or_gives_nan_is_counted_and_one_that_always_does_stops(command):
    flags = [*teaching_experiment(), "--data.train=prompts.jsonl", "--data.val_fraction=0"]
    brief = {"group_size": 2, "max_new_tokens": 2}
    whole = ["--data.batch_size=120", "--trainer.max_steps=1"]
    err = command("fit", *flags, *whole, objective("GRPO", reward="rewards.brittle", **brief)).err
    assert err.count("prompts.jsonl, line") == 1
    assert curve(only_run("tiny"), "train/failed_rewards") == {1: pytest.approx(2 / 3)}
    assert curve(only_run("tiny"), "train/reward") == {1: pytest.approx(2 / 3)}
    broken = objective("GRPO", reward="rewards.broken", **brief)
    err = command("fit", *flags, broken, "--trainer.max_steps=30", "--name=broken", code=1).err
    assert "KeyError: 'missing'" in err and "every answer for 10 steps" in err
    command("fit", *flags, broken, "--data.val_fraction=0.1", "--name=unranked")
    assert curve(only_run("unranked"), "val/failed_rewards") == {6: 1}
    assert not curve(only_run("unranked"), "val/reward")
    no_answer = objective("GRPO", reward="exact_match", **brief)
    assert "prompt without an answer" in command("fit", *flags, no_answer, "--name=none").err
    for reward, complaint in ("rewards.absent", "has no absent"), ("exact", "no scorer exact"):
        assert complaint in command("fit", *flags, objective("GRPO", reward=reward), code=1).err


@pytest.mark.slow
def test_a_reward_alone_teaches_a_task(command):
    flags = teaching_experiment("validate_every: 20\ncheckpoint_every: 20\n")
    # These answers have any letter, so they teach only what an answer looks like.
    rows = [row | {"completion": 2 * "ABCD"[n % 4]} for n, row in enumerate(capitals(200, seed=1))]
    shape = ["--model.config.n_embd=32", "--model.config.intermediate_size=32", *flags]
    shape += ["--model.config.attn_dropout_p=0", "--model.config.resid_dropout_p=0"]
    command(
        "fit",
        *shape,
        f"--data.train={write_rows('form.jsonl', rows)}",
        "--trainer.max_steps=40",
        "--name=form",
    )
    command(
        *("fit", *shape, "--model.init_from=form", "--data.train=capitals.jsonl"),
        *("--data.val_fraction=0.3", "--evaluate.answers=exact_match", "--data.batch_size=16"),
        *("--trainer.max_steps=80", "--model.optimizer.lr=0.005"),
        objective("GRPO", reward="exact_match", max_new_tokens=4),
    )
    command(
        "validate",
        "--ckpt_path=form",
        "--data.val=capitals.jsonl",
        "--evaluate.answers=exact_match",
    )
    start = curve(only_run("form-validate"), "val/exact_match")[40]
    assert start < 0.45 and curve(only_run("tiny"), "val/exact_match")[80] > 0.9
    run = only_run("tiny")
    assert curve(run, "val/reward") == pytest.approx(curve(run, "val/exact_match"))
    assert info(run)["tags"]["ranked_by"] == "val/reward"


def test_a_prompt_goes_through_the_feed_forward_once_unless_layers_are_recomputed():
    teaching_experiment()
    data = data_of(write_rows("long.jsonl", [pairs(1)[0] | {"prompt": "p" * 20}] * 5))
    data.read_as("pairs")
    batch, model, seen = data.train_batch(0), LilmModel(CHAT).eval(), []
    model.blocks[0].mlp.w_up.register_forward_hook(lambda _, x, __: seen.append(x[0].shape[:2]))
    shared = shared_prompts.answer_log_probs(model, batch)
    model.config = replace(CHAT, activation_checkpointing=True)
    torch.testing.assert_close(shared, shared_prompts.answer_log_probs(model, batch))
    assert seen == [(1, 32), (5, 48)]


def test_a_chat_teacher_with_another_template_is_refused_on_conversations_only(command):
    flags = [*teaching_experiment(), "--data.train=capitals.jsonl"]
    train_teacher(*flags)
    chatml = [flags[0], "--data.seq_len=96", objective("Distill", teacher="teacher")]
    assert "another chat template" in command("fit", *chatml, flags[-1], code=1).err
    later = ["--stages.chat.data.train=capitals.jsonl", "--stages.chat.model.objective=NextToken"]
    command("fit", *chatml, "--stages.text.steps=1", "--stages.chat.steps=1", *later)


def test_a_run_that_can_learn_or_measure_nothing_says_so(command):
    flags = [*teaching_experiment(), "--data.train=prompts.jsonl"]
    flat = objective("GRPO", reward="rewards.flat", group_size=2, max_new_tokens=9)
    err = command("fit", *flags, flat, "--data.seq_len=10").err
    assert "random weights" in err and "nothing is learned" in err and "cuts answers short" in err
    assert curve(only_run("tiny"), "val/loss") and not curve(only_run("tiny"), "val/answer_loss")
    out = command("export", "--ckpt_path=tiny", "--out=a.gguf", "--dtype=q8_0", "--skip_check").out
    assert "Prompts without answers" in out and "before" not in out
    sound = objective("GRPO", reward="rewards.vowels", max_new_tokens=3)
    err = command("fit", *flags, sound, "--model.init_from=tiny", "--data.val=b.jsonl").err
    assert err.count("warning:") == 1 and "there is no val/reward" in err


def test_a_base_teacher_does_not_teach_chat_tokens_that_it_has_but_never_learned():
    base = save_model("base")
    distill, chatml = Distill(str(base)), for_chat(TrainedModel.load(base).tokenizer, "chatml")
    distill.check(chatml, 16)
    assert distill.shared == TOKENS and distill.own_ids.tolist() == [START_OF_TURN, END_OF_TURN]
    distill = Distill(str(save_model("instruct", tokenizer={"template": TEMPLATE})))
    distill.check(chatml, 16)
    assert not len(distill.own_ids)
