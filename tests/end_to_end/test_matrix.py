"""Every command meets every kind of source, tokenizer and --ckpt_path, in pairs."""

import base64
import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lilm_lightning import LilmDataModule
from lilm_lightning.release import Chat, Sampling, TrainedModel, answer, score
from tests.dialogues import random_dialogues, write_dialogues
from tests.ideas import EXPERTS, Z_LOSS, save_ideas
from tests.processes import callback, lightning
from tests.published_models import save_model
from tests.records import checkpoints, curve, info, mlflow_runs, only_run, runs
from tests.scorers import TEMPLATE, answer_table, write_rows
from tests.speedups import speedups
from tests.teaching import REWARDS, objective, train_teacher
from tests.texts import RACE_OPTIONS, TINY, random_documents, tiny_experiment, write_documents

AXES = (
    (
        *("resume", "branch", "init_from", "validate", "test"),
        *("generate", "chat", "export", "inspect", "plan", "reproduce"),
    ),
    (
        *("file", "folder", "mixture", "password", "tokens", "stages", "chats", "imported"),
        *("distilled", "pairs", "prompts"),
    ),
    ("bytes", "bpe", "spaced", "wordpiece", "unigram"),
    ("file", "run", "name folder", "name", "last", "mlflow"),
)
TEXTS = random_documents(40, words=10)


def pairwise_cases():
    """Greedily, the case that covers the most pairs that are still missing."""
    # A BPE cannot be trained on tokens, and `last` is not a value of init_from's own.
    possible = [
        case
        for case in product(*AXES)
        if case[1:3] != ("tokens", "bpe") and (case[0], case[3]) != ("init_from", "last")
    ]
    pairs = {case: set(combinations(enumerate(case), 2)) for case in possible}
    missing = set().union(*pairs.values())
    while missing:
        yield (best := max(possible, key=lambda case: len(pairs[case] & missing)))
        missing -= pairs[best]


def tokenizer_setting(kind):
    if kind in ("bytes", "bpe"):
        return {"bytes": "bytes", "bpe": "bpe:280"}[kind]
    options = {"vocab_size": 90, "special_tokens": ["<unk>", "</s>"], "show_progress": False}
    if kind == "wordpiece":
        made, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer
        made.pre_tokenizer, made.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    else:
        is_bpe = kind == "spaced"
        made = Tokenizer(models.BPE(unk_token="<unk>") if is_bpe else models.Unigram())
        trainer = (
            trainers.BpeTrainer if is_bpe else partial(trainers.UnigramTrainer, unk_token="<unk>")
        )
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    made.train_from_iterator(TEXTS, trainer(**options))
    made.save("tokenizer.json")
    return "tokenizer.json"


def imported_model(family):
    """Each architecture, with a tokenizer of this family. Gives the setting for that."""
    kind = {"bytes": "llama", "spaced": "llama", "bpe": "qwen3"}.get(family, "lfm2")
    if family in ("bytes", "bpe"):
        rope = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0}
        rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
        scaled = {"rope_parameters": rope} if family == "bytes" else {}
        save_model(
            "base", kind, tokenizer={"adds_start": family == "bytes", "eos": "</s>"}, **scaled
        )
    else:
        own = Tokenizer.from_file(tokenizer_setting(family))
        save_model("base", kind, tokenizer={"eos": "</s>"}, vocab_size=own.get_vocab_size())
        own.save("base/tokenizer.json")
    shape = TINY.splitlines()[1]
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace(shape, "  init_from: base"))
    return "base"


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'ann:hunter2').decode()}":
            return self.send_error(401)
        return super().send_head()

    def log_message(self, *_):
        pass


def taught_flags(kind, tokenizer):
    """A teacher and adapters, or a stage of preferences or of a reward. Step 3 is inside it."""
    if kind == "distilled":
        train_teacher("--config=tiny.yaml", f"--data.tokenizer={tokenizer}")
        adapters = ["--model.lora.rank=2", "--model.train_only=embed_tokens,lm_head"]
        return [objective("Distill", teacher=str(checkpoints(only_run("teacher"))[-1])), *adapters]
    Path("rewards.py").write_text(REWARDS)
    Path("terse.jinja").write_text(TEMPLATE)
    words = sorted({word[:4] for text in random_documents(9, seed=5) for word in text.split()})
    sides = {"chosen": "a", "rejected": "b"} if kind == "pairs" else {}
    write_rows("taught.jsonl", [{"prompt": word, **sides} for word in words])
    arguments = {} if sides else {"reward": "rewards.vowels", "max_new_tokens": 3}
    taught = objective("DPO" if sides else "GRPO", "stages.two.model.objective", **arguments)
    stages = "--stages={one: {steps: 2}, two: {steps: 4, data.train: taught.jsonl}}"
    return [stages, taught, "--data.chat_template=terse.jinja"]


def source_flags(kind, tokenizer, request):
    if kind in ("distilled", "pairs", "prompts"):
        return taught_flags(kind, tokenizer)
    if kind == "folder":
        Path("texts").mkdir()
        Path("texts/test.txt").write_text("Not to be trained on.")
        for number, text in enumerate(TEXTS):
            Path(f"texts/train-{number}.txt").write_text(text)
    if kind == "tokens":
        encoder = LilmDataModule(tokenizer=tokenizer).tokenizer
        ids = [token for text in TEXTS for token in (encoder.eot_id, *encoder.encode(text))]
        np.array(ids, "<u2").tofile("a.bin")
    if kind == "password":
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=Path.cwd()))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        request.addfinalizer(server.shutdown)
        return [f"--data.train=http://ann:hunter2@127.0.0.1:{server.server_port}/a.jsonl"]
    if kind == "chats":
        write_dialogues("chats.jsonl", [["a", text[:9]] for _, text in random_dialogues(200, 0, 1)])
        Path("terse.jinja").write_text(
            "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
            "{{ cue if add_generation_prompt }}"
        )
        both = "[{path: a.jsonl, weight: 1}, {path: chats.jsonl, weight: 1, train_on: last_answer}]"
        template = ["--data.chat_template=terse.jinja", "--data.chat_template_kwargs={cue: b}"]
        scored = ["--evaluate.answers=json_match", "--keep_best=val/json_match"]
        return [f"--data.train={both}", *template, Z_LOSS, *scored]
    mixture = "[{path: a.jsonl, weight: 2}, {path: b.jsonl, weight: 1}]"
    return {
        "file": [speedups("cast_once", "fused_sums", "fit_micro_batch")],
        "imported": [],
        # With a user's mixer, which so meets every command and --ckpt_path without more cases.
        "folder": [
            "--data.train={path: texts, split: train}",
            "--model.config.layer_types=[tests.mixers.Decayed]",
        ],
        "tokens": ["--data.train=a.bin", *RACE_OPTIONS],
        # Likewise with a user's objective and feed-forward networks.
        "mixture": [f"--data.train={mixture}", Z_LOSS, EXPERTS],
        "stages": [
            f"--stages={{one: {{steps: 2}}, two: {{steps: 4, data.train: {mixture}}}}}",
            "--stages.two.model.objective=zloss.ZLoss",
        ],
    }[kind]


@pytest.mark.slow
@pytest.mark.parametrize(("action", "source", "family", "path_kind"), list(pairwise_cases()))
def test_a_command_on_a_stopped_run(action, source, family, path_kind, command, store, request):
    config = tiny_experiment("validate_every: 3\n")
    save_ideas()
    tokenizer = (imported_model if source == "imported" else tokenizer_setting)(family)
    but_tokenizer = [config, *source_flags(source, tokenizer, request)]
    flags = [*but_tokenizer, f"--data.tokenizer={tokenizer}"]
    lightning("fit", *flags, callback("NoteRows"), callback("Signal", step=3), code=143)
    run, loss = only_run("tiny"), curve(only_run("tiny"), "val/loss")[3]
    path = {"file": checkpoints(run)[-1], "run": run, "name folder": run.parent, "name": "tiny"}
    if path_kind == "mlflow":
        command("sync", run)
        path["mlflow"] = f"runs:/{mlflow_runs()[1][0].info.run_id}"
    path = path.get(path_kind, "last")
    has_stages = source in ("stages", "pairs", "prompts")
    given, quiet = f"--ckpt_path={path}", "--trainer.logger=false"

    if action in ("resume", "branch", "init_from"):
        if action == "init_from":
            lightning("fit", *flags, f"--model.init_from={path}", callback("NoteRows"))
        else:
            smaller = ["--data.batch_size=4"]
            if has_stages:  # Step 3 comes again, and must not be stopped at.
                smaller = ["--stages.two.data.batch_size=4", "--trainer.callbacks=[]"]
            lightning("fit", given, *smaller * (action == "branch"))
        assert len(runs("tiny")) == (1 if action == "resume" else 2)
        newest = runs("tiny")[-1]
        assert info(newest)["status"] == "FINISHED"
        assert curve(newest, "val/tokens")[6] == curve(run, "val/tokens")[3]
        assert curve(newest, "val/overlap")[6] == 0
        # An edited stage takes its steps again, and the rows of prompts are empty.
        if source != "prompts" and (not has_stages or action == "resume"):
            rows = Path("rows").read_text().split()
            assert len(set(rows)) == len(rows) > 24
    elif action == "validate":
        command("validate", given, quiet)
        assert curve(only_run("tiny-validate"), "val/loss") == {3: pytest.approx(loss, abs=1e-6)}
        assert source != "chats" or answer_table(only_run("tiny-validate")) == answer_table(run)
    elif action == "test":
        texts = random_documents(2, seed=9)
        command("test", given, quiet, f"--data.test={write_documents('t.jsonl', texts)}")
        encoder = LilmDataModule("a.jsonl", tokenizer=tokenizer).tokenizer
        tokens = curve(only_run("tiny-test"), "test/tokens")[3]
        assert (
            tokenizer == "bpe:280" or tokens == sum(len(encoder.encode(t)) + 1 for t in texts) - 1
        )
        assert curve(only_run("tiny-test"), "test/loss")[3] == pytest.approx(loss, abs=0.5)
        assert curve(only_run("tiny-test"), "test/overlap")[3] == 0
    elif action == "generate":
        words = ["--prompt=ab", "--max_new_tokens=8", "--seed=1"]
        direct = command("generate", f"--ckpt_path={checkpoints(run)[-1]}", *words).out
        assert direct and command("generate", given, *words).out == direct
        trained, texts = TrainedModel.load(path), random_documents(3, seed=9)
        losses = score(trained, texts)
        assert losses == pytest.approx([score(trained, [text])[0] for text in texts], abs=1e-5)
        assert np.mean(losses) == pytest.approx(loss, abs=1)
    elif action == "chat":
        chats = write_dialogues("more.jsonl", random_dialogues(30, 1, most_turns=1, most_words=2))
        longer = ["--data.seq_len=96", "--model.config.max_seq_len=96", "--stages=null"]
        tuning = [f"--data.train={chats}", "--trainer.max_steps=5", "--trainer.callbacks=[]"]
        scored = ["--evaluate.answers=exact_match,json_match", "--evaluate.max_new_tokens=8"]
        lightning("fit", given, *longer, *tuning, *scored, "--name=tuned")
        assert curve(only_run("tuned"), "val/answer_tokens")[5] > 0
        words = ["--prompt=ab", "--max_new_tokens=8", "--seed=1"]
        reply = command("chat", "--ckpt_path=tuned", *words).out
        assert "<|im_" not in reply and command("chat", "--ckpt_path=last", *words).out == reply
        tuned, sampling = TrainedModel.load("tuned"), Sampling(seed=1)
        asked = answer_table(only_run("tuned"))
        said = answer(tuned, [row["question"] for row in asked], 8, Sampling(temperature=0))
        assert [row["answer"].strip() for row in asked] == [text.strip() for text in said]
        chat = Chat(tuned, None, 8, sampling)
        assert [chat.reply("ab")] == answer(tuned, ["ab"], 8, sampling) == [reply]
        Path("asked.txt").write_text("ba ab\nab\n")
        lines = command("chat", "--ckpt_path=tuned", "--batch=asked.txt", *words[1:]).out
        answers = [json.loads(line)["answer"] for line in lines.split("\n")[:-1]]
        assert answers == answer(tuned, ["ba ab", "ab"], 8, sampling) and answers[1] == reply
        if source == "chats":  # ChatML's wrapping of a result takes more than these 96 tokens.
            chat.reply(tool_results=["c"])
            assert [message["role"] for message in chat.messages[-2:]] == ["tool", "assistant"]
    elif action == "export":
        stock = ["export", given, "--out=stock", "--format=transformers"]
        gguf = ["export", given, "--out=gguf", "--format=gguf", "--dtype=q4_0"]
        obstacles = {
            "folder": "tests.mixers.Decayed",
            "tokens": "bigram_rows",
            "mixture": "Experts",
        }
        if obstacle := obstacles.get(source):
            assert obstacle in command(*stock, code=1).err
        else:
            assert "Checked in" in command(*stock).out
            is_exact = family in ("bytes", "bpe")
            printed = command(*gguf, code=int(not is_exact))
            assert is_exact or "data.tokenizer" in printed.err
        command("export", given, "--out=out")
        expected = {"out": pytest.approx(loss, abs=1e-6)}
        if not obstacle:
            expected["stock"] = expected["out"]
        if Path("gguf").exists():
            before, after = re.search(r"  loss +(\S+) +(\S+)", printed.out).groups()
            assert float(before) == pytest.approx(loss, abs=6e-5)
            expected["gguf"] = pytest.approx(float(after), abs=6e-5)
        for start, wanted in expected.items():
            command("validate", *but_tokenizer, f"--model.init_from={start}", f"--name={start}")
            assert curve(only_run(f"{start}-validate"), "val/loss") == {0: wanted}
            tags = (info(each)["tags"] for each in (run, only_run(f"{start}-validate")))
            assert len({each["data.tokenizer.fingerprint"] for each in tags}) == 1
    elif action == "reproduce":
        # A record has no password, and the probe's signal would stop this run too.
        data = [flag for flag in flags if str(flag).startswith("--data.train=http")]
        lightning("reproduce", path, *data, "--trainer.callbacks=[]")
        again = only_run("tiny-reproduced")
        assert curve(again, "val/loss")[3] == pytest.approx(loss, abs=1e-6)
        assert curve(again).keys() == set(range(1, 7))
    elif action == "inspect":
        shown = command("inspect", given, "--step=3").out
        assert shown.count("\nRow ") == 8 and command("inspect", *flags, "--step=3").out == shown
    else:
        assert json.loads(command("plan", given, "--format=json").out)["tokens"] == 6 * 8 * 16
    stored = (
        file for folder in ("runs", "out", "stock", "gguf") for file in Path(folder).rglob("*")
    )
    assert not any(file.is_file() and b"hunter2" in file.read_bytes() for file in stored)
