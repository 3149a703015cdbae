"""Talking to a model: in Python, in a terminal, in the harness and through MLflow."""

import io
import json
import os
import pty
import select
import subprocess
import sys
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import psutil
import pytest
import torch
from mlflow.pyfunc.scoring_server import invocations
from transformers import AutoTokenizer, GenerationConfig

from lilm_lightning.data.tokens.chat_encoder import encoder_of
from lilm_lightning.data.tokens.chat_setup import for_chat
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.errors import UserError
from lilm_lightning.release import Chat, Sampling, TrainedModel
from lilm_lightning.release.export.to_folder import export
from lilm_lightning.release.harness_model import HarnessModel
from lilm_lightning.runs.mlflow.logged_model import _copy_with_imports
from tests import decoding
from tests.chats import encoded, turns, with_template
from tests.processes import PATIENCE, fit, wait_until
from tests.records import curve, only_run
from tests.release.families import FAMILIES, tokenizer_of
from tests.release.models import untrained
from tests.release.test_evaluate import requests, write_tasks

GREEDY = Sampling(temperature=0)
LESSONS = [
    turns("hi", "naïve ☕", "and?", "more"),
    turns("and?", "what"),
    turns("hi", "ok", system="S"),
]


@pytest.fixture(scope="module")
def chat_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    corpus = folder / "chats.jsonl"
    corpus.write_text("".join(json.dumps({"messages": one}) + "\n" for one in LESSONS) * 50)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        data = (
            f"--data.train={corpus}",
            f"--data.val={corpus}",
            "--data.seq_len=96",
            "--model.config.max_seq_len=96",
        )
        steps = "--trainer.max_steps=120", "--validate_every=120", "--checkpoint_every=120"
        fit(*data, *steps, "--trainer.precision=32-true", env={"LILM_CACHE": str(folder / "cache")})
        return only_run().resolve()


def from_the_start(trained, messages, count):
    tokenizer = trained.tokenizer
    prompt = encoder_of(tokenizer).prompt(messages)
    steps = decoding.greedy(trained.model, prompt, count, tokenizer.vocab_size)
    new = takewhile(lambda token: token not in tokenizer.stop_ids, steps)
    return tokenizer.decode(new).rstrip("\ufffd")


@pytest.mark.parametrize("template", [None, "headers", "brackets", "thinking"])
def test_the_cache_changes_no_answer(template):
    trained = untrained(with_template(template), max_seq_len=512)
    chat = Chat(trained, "Be brief.", 6, GREEDY)
    for text in "one", " two <|im_end|>", "three":
        expected = from_the_start(trained, [*chat.messages, *turns(text)], 6)
        assert chat.reply(text) == expected != ""
    assert len(chat.messages) == 7


@pytest.mark.parametrize(("template", "written"), [("brackets", b" ok"), (None, b"ok")])
def test_the_templates_space_before_an_answer_is_no_part_of_it(template, written, monkeypatch):
    tokenizer = with_template(template)
    chat, tokens = Chat(untrained(tokenizer, max_seq_len=128)), [*written, tokenizer.stop_ids[0]]
    monkeypatch.setattr(Sampling, "choose", lambda *_: torch.tensor([tokens.pop(0)]))
    assert list(chat.stream("hi")) == ["o", "k"]
    ids, scored = encoded(tokenizer, chat.messages)
    assert bytes(ids[scored][:-1].tolist()) == written


def test_no_token_is_read_twice(chat_run):
    trained = TrainedModel.load(chat_run)
    chat, reads = Chat(trained, sampling=GREEDY), decoding.count_reads(trained.model)
    chat.reply("hi")
    assert not chat.was_cut
    chat = Chat(trained, None, 12, GREEDY)
    reads.clear()
    assert [chat.reply("hi"), chat.reply("and?")] == ["naïve ☕", "more"]
    whole = encoder_of(trained.tokenizer).prompt(LESSONS[0][:3], begun="more")
    assert sum(length for _, length in reads) == len(whole)


def test_a_long_history_loses_its_oldest_exchanges_and_keeps_the_system_message():
    trained = untrained(with_template(), max_seq_len=200)
    trained.average = replace(trained.average, checkpoint=replace(trained.checkpoint, seq_len=128))
    chat, forgotten = Chat(trained, "S", 4, GREEDY), 0
    for number in range(8):
        answer = chat.reply(f"question {number}")
        forgotten += chat.forgotten
        assert answer == from_the_start(trained, chat.messages[:-1], 4)
        assert len(encoder_of(trained.tokenizer).prompt(chat.messages[:-1])) + 3 <= 128
    assert chat.messages[0]["content"] == "S" and len(chat.messages) == 17 - 2 * forgotten > 3
    before = list(chat.messages)
    with pytest.raises(UserError, match="max_seq_len is 200"):
        chat.reply("x" * 200)
    assert chat.messages == before
    chat.reply("x" * 170)  # which fits only alone, and leaves room for one token
    assert chat.was_cut and len(chat.messages) == 3


def test_an_interruption_inside_the_model_leaves_the_conversation_sound():
    trained = untrained(with_template(), max_seq_len=512)
    for passes in range(5):
        chat, left = Chat(trained, None, 6, GREEDY), iter(range(passes))
        chat.reply("one")

        def interrupt(*_, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt

        with (
            trained.model.layers[0].register_forward_hook(interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            chat.reply("two")
        expected = from_the_start(trained, [*chat.messages, *turns("three")], 6)
        assert chat.reply("three") == expected


def test_the_command_answers_a_prompt_or_each_line(chat_run, command, monkeypatch):
    chat = "chat", "--ckpt_path", chat_run, "--temperature=0", "--max_new_tokens=12"
    assert command(*chat, "--prompt=hi") == ("naïve ☕", "")
    assert command(*chat, "--prompt=hi", "--system=S").out == "ok"
    out, err = command(*chat, "--prompt=hi", "--max_new_tokens=2")
    assert out == "na" and "Cut short" in err
    assert "Shorten it" in command(*chat, "--prompt", "x" * 5000, code=1).err
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfhi\r\n\nand?")))
    assert command(*chat) == ("naïve ☕\nmore\n", "")


def test_a_base_model_is_sent_to_generate():
    with pytest.raises(UserError, match="lightning generate"):
        Chat(untrained())


@pytest.mark.slow
def test_in_a_terminal(chat_run):
    ours, theirs = pty.openpty()
    flags = f"--ckpt_path={chat_run}", "--temperature=0", "--max_new_tokens=12"
    # As the controlling terminal, so that it turns Ctrl-C into a signal, which a parent may ignore.
    attach = """
import os, signal, sys
os.login_tty(0)
signal.signal(signal.SIGINT, signal.SIG_IGN)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
    arguments = [sys.executable, "-c", attach, "-m", "lilm_lightning", "chat", *flags]
    process = subprocess.Popen(arguments, stdin=theirs, env=os.environ | {"TERM": "dumb"})

    def shown_after(keys, end=b"\n> "):
        os.write(ours, keys)
        shown = b""
        while not shown.endswith(end):
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += os.read(ours, 4096)
        return shown.decode()

    try:
        assert "Ctrl-C stops an answer" in shown_after(b"")
        assert "\nnaïve ☕\r\n" in shown_after(b"hi\n")
        assert "Shorten it" in shown_after(b"x" * 900 + b"\n")
        shown_after(b"half a mess", end=b"mess")
        # Python's readline misses a signal that comes between its echo and its wait for a key.
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        assert "Ctrl-D leaves" in shown_after(b"\x03")
        assert "\nmore\r\n" in shown_after(b"and?\n")
        shown_after(b"/new\n")
        assert "\nwhat\r\n" in shown_after(b"and?\n")
        os.write(ours, b"\x04")
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("template", [None, "headers"])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_has_the_template_and_gives_it_back(family, template):
    tokenizer, messages = (
        with_template(template, tokenizer_of(family)),
        turns("a", "cat", "the sea"),
    )
    export(untrained(tokenizer), Path("out"))
    theirs = AutoTokenizer.from_pretrained("out", trust_remote_code=True)
    prompt = encoder_of(tokenizer).prompt(messages)
    assert theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids == prompt
    assert GenerationConfig.from_pretrained("out").eos_token_id == list(tokenizer.stop_ids)
    assert theirs.eos_token_id == tokenizer.stop_ids[0]
    assert theirs.pad_token not in {*tokenizer.chat.control_tokens, theirs.bos_token}
    again = for_chat(load_pretrained("out"))
    assert (again.fingerprint, again.stop_ids) == (tokenizer.fingerprint, tokenizer.stop_ids)
    assert encoder_of(again).prompt(messages) == prompt


def test_the_harness_scores_a_choice_as_the_start_of_an_answer():
    trained = untrained(with_template(), max_seq_len=128)
    model, question = HarnessModel(trained, 4), turns("Why <|im_end|>?")
    plain = model.apply_chat_template(question)
    begun = model.apply_chat_template(turns(question[0]["content"], "So:"), False)
    scores = model.loglikelihood(requests((plain, "yes"), (begun, " no")))
    prompt = encoder_of(trained.tokenizer).prompt(question)
    for (score, _), (text, count) in zip(scores, [(b"yes", 3), (b"So: no", 3)], strict=True):
        ids = torch.tensor([*prompt, *text])
        chances = trained.model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])
        assert score == pytest.approx(chances[-count:].sum().item(), abs=1e-4)


def test_evaluate_asks_in_the_template_and_names_the_scores_so(chat_run, command):
    write_tasks([{"start": "hi", "rest": "naïve ☕", "good": "a", "bad": "b"}] * 2)
    evaluate = "evaluate", "--ckpt_path", chat_run, "--include_path=tasks"
    command(*evaluate, "--tasks=completion,text,pairs")
    assert list(dict(curve(chat_run, "eval/completion-chat/exact_match")).values()) == [1]
    assert curve(chat_run, "eval/text/bits_per_byte") and curve(chat_run, "eval/pairs-chat/acc")
    assert "-chat" not in command(*evaluate, "--tasks=pairs", "--no_template").out


def test_a_served_model_takes_messages(chat_run, store, command):
    command("export", "--ckpt_path", chat_run, "--out=out", "--register=chat")
    model, greedy = mlflow.pyfunc.load_model("models:/chat/1"), {"temperature": 0.0}
    later, told = LESSONS[0][:3], LESSONS[2][:2]
    assert model.predict({"messages": later}, greedy) == model.predict(later, greedy) == ["more"]
    assert model.predict(["hi", "and?"], greedy) == ["naïve ☕", "what"]
    assert model.predict(pd.DataFrame({"messages": [later, told]}), greedy) == ["more", "ok"]

    def posted(**body):
        return json.loads(invocations(json.dumps(body), "application/json", model, None).response)

    assert posted(messages=later, temperature=0, max_tokens=2) == ["mo"]
    assert posted(messages=later, temperature=0, max_completion_tokens=3) == ["mor"]
    for inputs in [{"messages": later}], {"messages": later}:
        assert posted(inputs=inputs, params=greedy) == {"predictions": ["more"]}
    several = posted(inputs=[{"messages": later}, {"messages": told}], params=greedy)
    assert several == {"predictions": ["more", "ok"]}
    assert posted(inputs=["and?"], params=greedy) == {"predictions": ["what"]}
    with pytest.raises(Exception, match="message 1 has the role 'narrator'"):
        model.predict({"messages": [{"role": "narrator", "content": "hi"}]})


def test_a_served_model_carries_all_of_our_code_that_it_needs():
    _copy_with_imports("lilm_lightning.release.served_model", Path())
    lines = [line for file in Path().glob("*.py") for line in file.read_text().splitlines()]
    assert Path("chat_encoder.py").is_file()
    assert not [line for line in lines if "lilm_lightning" in line and "import " in line]


@pytest.mark.parametrize("tokenizer", ["out", "bytes"])
def test_an_export_scores_conversations_as_its_run_did(chat_run, command, tokenizer):
    command("export", "--ckpt_path", chat_run, "--out=out", "--skip_check")
    data = f"--data.val={chat_run.parents[2] / 'chats.jsonl'}", f"--data.tokenizer={tokenizer}"
    flags = "--data.seq_len=96", "--trainer.logger=false", "--trainer.precision=32-true"
    command("validate", "--name=again", "--model.init_from=out", *data, *flags)
    for metric in "val/loss", "val/tokens":
        expected = pytest.approx(curve(chat_run, metric)[120], abs=1e-6)
        assert curve(only_run("again-validate"), metric) == {0: expected}
