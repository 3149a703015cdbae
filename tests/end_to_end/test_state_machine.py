"""Any chain of fits, stops, resumes, branches, stages and edits keeps the promises of history."""

import json
import os
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from tests.dialogues import write_dialogues
from tests.ideas import EXPERTS, save_ideas
from tests.processes import callback, lightning
from tests.published_models import save_model
from tests.records import (
    assert_identical,
    checkpoints,
    curve,
    info,
    load,
    only_run,
    runs,
    saved_steps,
)
from tests.scorers import answer_table, write_rows
from tests.speedups import speedups
from tests.teaching import objective
from tests.texts import RACE_OPTIONS, random_documents, tiny_experiment, write_documents

EOT = 256
# So terse that a row of 16 tokens holds one conversation or two.
TEMPLATE = (
    "{% for m in messages %}{{ '' if terse else m.role.upper() }}{{ m.content }}<|end|>{% endfor %}"
)
SCORER = "def shared(answer, record):\n    return len(set(answer) & set(record.expected))\n"
picks = st.integers(0, 1000)
changes = st.fixed_dictionaries(
    {},
    optional={
        "data.batch_size": st.sampled_from([5, 12, 40]),
        "data.seq_len": st.sampled_from([16, 24]),
        "data.val_fraction": st.sampled_from([0.1, 0.3]),
        "seed_everything": st.integers(0, 2),
        "keep_every": st.sampled_from([2, 3]),
        "model.objective": st.sampled_from(["NextToken", "zloss.ZLoss"]),
    },
)
mixtures = st.lists(st.tuples(picks, st.integers(1, 5)), min_size=1, max_size=3)
stops = st.sampled_from([None, None, "SIGTERM", "SIGQUIT", "SIGKILL"])


def imported_model():
    """An LFM2 of the shape in tiny.yaml, whose ids are bytes too."""
    if not Path("base").exists():
        shape = {"hidden_size": 8, "intermediate_size": 8, "block_auto_adjust_ff_dim": False}
        save_model("base", "lfm2", vocab_size=EOT + 1, **shape)
        Path("base/tokenizer.json").write_text(ByteTokenizer().to_json())
        Path("base/tokenizer_config.json").unlink()
    return "base"


def random_chats(count, seed):
    """Each is known by its answer, in capitals, which the plain text lacks."""
    words = (text.strip().upper() for text in random_documents(count, f"chats {seed}", words=2))
    return [("?", word.replace(" ", "")[: 5 + number % 4]) for number, word in enumerate(words)]


def is_chat(name):
    return name.startswith("q")


def write_source(name, texts):
    return (write_dialogues if is_chat(name) else write_documents)(f"{name}.jsonl", texts)


def answers_in(text):
    return re.findall("[A-Z]+", text)


def reading(run):
    """The rows of each step, as it was last taken, and the text that was validated on."""
    path, steps, scored = run / "reading.jsonl", {}, []
    for entry in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        steps |= {entry["step"]: entry["rows"]} if "step" in entry else {}
        scored += entry.get("scored", [])
    return steps, "".join("\0" if token == EOT else chr(token) for token in scored)


class Research(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home, self.folder = Path.cwd(), tempfile.mkdtemp(dir=Path.cwd())
        os.chdir(self.folder)
        tiny_experiment("checkpoint_every: 2\nkeep_checkpoints: 1\nvalidate_every: 1\n")
        self.texts = {name: random_documents(40, n, words=10) for n, name in enumerate("abc")}
        self.texts = {"q": random_chats(30, 0), **self.texts}
        write_source("q", self.texts["q"])
        Path("terse.jinja").write_text(TEMPLATE)
        save_ideas()
        Path("likeness.py").write_text(SCORER)
        #: For each run, the run and step that it began at, and whether it counts on from there.
        self.parents = {}
        self.kept = set()

    def teardown(self):
        os.chdir(self.home)
        shutil.rmtree(self.folder)

    def mixture(self, entries):
        names = list(self.texts)
        weights = {names[pick % len(names)]: weight for pick, weight in entries}
        return json.dumps([{"path": f"{name}.jsonl", "weight": w} for name, w in weights.items()])

    def fit(
        self, *flags, change=None, start=0, stop=None, parent=None, is_export=False, fast=False
    ):
        flags += tuple(f"--{key}={value}" for key, value in (change or {}).items())
        if not any(flag.startswith("--evaluate") for flag in flags) and parent:
            flags += ("--evaluate.answers=[]", "--keep_best=null")  # Its text may have no chats.
        flags += ("--data.chat_template=terse.jinja", "--data.chat_template_kwargs={terse: true}")
        probes = [json.loads(callback("NoteReading").partition("=")[2])]
        if fast:
            changed = speedups("cast_once", "fused_sums", "fit_micro_batch")
            probes.append(json.loads(changed.partition("=")[2]))
        if stop:
            signal = callback("Signal", step=start + 3, name=stop)
            probes.append(json.loads(signal.partition("=")[2]))
        before = {path.parent for path in Path("runs/tiny").glob("*/run.json")}
        code = {None: 0, "SIGTERM": 143, "SIGQUIT": 131, "SIGKILL": -9}[stop]
        done = lightning("fit", *flags, f"--trainer.callbacks={json.dumps(probes)}", code=None)
        # An export does not carry the held-out text, on which a checkpoint can fall back.
        assert done.code == code or (is_export and "Nothing can be held out" in done.stderr), (
            done.stderr
        )
        for run in set(runs("tiny")) - before:
            self.parents[run] = parent
            if parent and not is_export:
                self.kept.add(parent[0] / "checkpoints" / f"step-{parent[1]:07d}.ckpt")

    def checkpoint(self, pick):
        found = [(run, step) for run in runs("tiny") for step in saved_steps(run)]
        run, step = found[-1 - pick % len(found)]
        return run, step, run / "checkpoints" / f"step-{step:07d}.ckpt"

    def unfinished(self):
        return [r for r in runs("tiny") if info(r)["status"] != "FINISHED" and checkpoints(r)]

    @initialize(entries=mixtures, stop=stops, is_imported=st.booleans())
    def begin(self, entries, stop, is_imported):
        start = {1: [EXPERTS], 2: RACE_OPTIONS, 3: []}[len(entries)]
        start = [f"--ckpt_path={imported_model()}"] if is_imported else start
        flags = ["--config=tiny.yaml", f"--data.train={self.mixture(entries)}", *start]
        self.fit(*flags, stop=stop, fast=EXPERTS not in start)

    @precondition(lambda self: self.unfinished())
    @rule(pick=picks, is_damaged=st.booleans())
    def resume(self, pick, is_damaged):
        run, count = self.unfinished()[pick % len(self.unfinished())], len(runs("tiny"))
        if is_damaged:
            *earlier, newest = checkpoints(run)
            files = [run / name for name in ("run.json", "config.yaml", "metrics.jsonl")]
            for path in files + [newest] * bool(earlier and newest not in self.kept):
                os.truncate(path, path.stat().st_size - 10)
        self.fit(f"--ckpt_path={run}")
        assert sorted(run.glob("checkpoints/*")) == checkpoints(run)
        assert info(run)["status"] == "FINISHED" and len(runs("tiny")) == count

    @rule(pick=picks, change=changes, entries=st.none() | mixtures, stop=stops)
    def branch(self, pick, change, entries, stop):
        run, step, path = self.checkpoint(pick)
        flags = [f"--ckpt_path={path}", "--stages=null", f"--trainer.max_steps={step + 5}"]
        flags += [f"--data.train={self.mixture(entries)}"] if entries else []
        flags.append(f"--model.optimizer.lr={0.01 + 1e-4 * len(self.parents)}")
        self.fit(*flags, change=change, start=step, stop=stop, parent=(run, step, True))

    @rule(pick=picks, change=changes, entries=mixtures)
    def start_from_weights(self, pick, change, entries):
        run, step, path = self.checkpoint(pick)
        flags = ["--config=tiny.yaml", f"--model.init_from={path}"]
        flags.append(f"--data.train={self.mixture(entries)}")
        self.fit(*flags, change=change, parent=(run, step, False))

    @rule(pick=picks, change=changes, entries=mixtures, stop=stops)
    def start_from_an_export(self, pick, change, entries, stop):
        """What descends from the imported model comes back as an imported model."""
        run, step, path = self.checkpoint(pick)
        form = "transformers" if "init_from.model_type" in info(run)["tags"] else "lilm"
        out = tempfile.mkdtemp(dir=".")
        lightning(
            "export", f"--ckpt_path={path}", f"--out={out}", f"--format={form}", "--skip_check"
        )
        flags = ["--config=tiny.yaml", f"--model.init_from={out}", "--mixer=tests.mixers.Decayed"]
        flags.append("--mixer=experts.Experts")
        flags.append(f"--data.train={self.mixture(entries)}")
        self.fit(*flags, change=change, stop=stop, parent=(run, step, False), is_export=True)

    @rule(
        first=mixtures,
        second=mixtures,
        batch=st.sampled_from([5, 30]),
        stop=stops,
        is_imported=st.booleans(),
    )
    def train_in_stages(self, first, second, batch, stop, is_imported):
        flags = ["--config=tiny.yaml", f"--data.train={self.mixture(first)}"]
        flags += ["--stages.one.steps=3", "--stages.two.steps=3"]
        flags += ["--stages.two.model.objective=zloss.ZLoss"] * (batch == 5)
        mixer = "--model.config.layer_types=[tests.mixers.Decayed, attention]"
        flags.append(f"--model.init_from={imported_model()}" if is_imported else mixer)
        replay = [{"stage": "one", "weight": 1}] * (len(second) == 1)
        flags.append(
            f"--stages.two.data.train={json.dumps(json.loads(self.mixture(second)) + replay)}"
        )
        self.fit(*flags, f"--stages.two.data.batch_size={batch}", stop=stop, fast=is_imported)

    @rule(pick=picks)
    def prune(self, pick):
        """Whatever the rules let a run delete, it deletes when it saves with one to keep."""
        run, step, path = self.checkpoint(pick)
        flags = ["--stages=null", f"--trainer.max_steps={step + 7}", "--keep_checkpoints=1"]
        flags.append(f"--model.optimizer.lr={0.01 + 1e-4 * len(self.parents)}")
        self.fit(f"--ckpt_path={path}", *flags, parent=(run, step, True))
        newest = runs("tiny")[-1]
        every = json.loads(info(newest)["tags"]["retention"])["keep_every"][0]
        multiples = {n for n in range(step + 1, step + 8) if every and n % every == 0}
        curves = filter(None, (curve(newest, key) for key in ("val/loss", "val/answer_loss")))
        saves = [n for n in range(step + 1, step + 8) if n % 2 == 0 or n in {*multiples, step + 7}]
        best = {min(saves, key=losses.get) for losses in curves}
        assert set(saved_steps(newest)) == multiples | best | {step + 7}

    @rule(pick=picks, entries=mixtures, stop=stops)
    def score_answers(self, pick, entries, stop):
        """Whatever came before, the questions are the held-out ones, and the best step is kept."""
        run, step, path = self.checkpoint(pick)
        sources = json.loads(self.mixture(entries))
        seed = len(self.texts)
        self.texts[name := f"q{seed}"] = random_chats(30, seed)
        sources.append({"path": write_source(name, self.texts[name]), "weight": 1})
        flags = [f"--ckpt_path={path}", "--stages=null", f"--trainer.max_steps={step + 5}"]
        flags += [f"--data.train={json.dumps(sources)}", "--keep_checkpoints=1"]
        flags += ["--evaluate.answers=likeness.shared", "--keep_best=val/shared"]
        self.fit(*flags, start=step, stop=stop, parent=(run, step, True))
        newest = runs("tiny")[-1]
        scores = {at: value for at, value in curve(newest, "val/shared").items() if at > step}
        # A kill may come while the best step is still being written.
        assert stop == "SIGKILL" or max(scores, key=scores.get) in saved_steps(newest)
        asked = {row["expected"] for row in answer_table(newest)}
        assert asked == set(answers_in(reading(newest)[1]))

    @rule(pick=picks, kind=st.sampled_from(["Distill", "DPO", "GRPO"]), rank=st.integers(0, 2))
    def teach(self, pick, kind, rank):
        """Whatever came before, an objective resumes exactly, and keeps a clean hold-out."""
        _, step, path = self.checkpoint(pick)
        asked = [text.strip()[:3] + "?" for text in random_documents(60, "asked", words=1)]
        sides = {"chosen": "y", "rejected": "n"} if kind == "DPO" else {"completion": "y"}
        source = write_rows(f"{kind}.jsonl", [{"prompt": prompt, **sides} for prompt in asked])
        arguments = {
            "Distill": {"teacher": str(path), "on_policy": True, "max_new_tokens": 3},
            "DPO": {},
            "GRPO": {"reward": "likeness.shared", "max_new_tokens": 3},
        }
        flags = [f"--ckpt_path={path}", "--stages=null", f"--trainer.max_steps={step + 4}"]
        flags += [f"--data.train={source}", objective(kind, **arguments[kind])]
        flags += ["--evaluate.answers=[]", "--keep_best=null", "--data.val_fraction=0.1"]
        flags += ["--data.chat_template=terse.jinja", "--data.chat_template_kwargs={terse: true}"]
        if rank:  # A new chat token needs the tables to train, whether or not they are tied.
            tables = {"embed_tokens", "lm_head"} & {
                k.split(".")[1] for k in load(path)["state_dict"]
            }
            flags += [f"--model.lora.rank={rank}", f"--model.train_only={','.join(sorted(tables))}"]
        whole, stopped = (f"{name}{len(list(Path('runs').iterdir()))}" for name in "ws")
        lightning("fit", *flags, f"--name={whole}", "--trainer.callbacks=[]")
        signal = callback("Signal", step=step + 2).partition("=")[2]
        lightning("fit", *flags, f"--name={stopped}", f"--trainer.callbacks=[{signal}]", code=143)
        lightning("fit", f"--ckpt_path={stopped}", "--trainer.callbacks=[]")
        assert_identical(only_run(whole), only_run(stopped))
        assert not any(curve(only_run(whole), "val/overlap").values())

    @rule(pick=picks)
    def reproduce(self, pick):
        """Whatever its ancestors and stops, a run's record gives its curve again."""
        run, *_ = self.checkpoint(pick)
        before = set(runs("tiny-reproduced"))
        lightning("reproduce", run, "--trainer.callbacks=[]")
        (again,) = set(runs("tiny-reproduced")) - before
        ours, theirs = curve(again), curve(run)
        assert (shared := ours.keys() & theirs.keys())
        assert all(ours[step] == pytest.approx(theirs[step], abs=1e-4) for step in shared)

    @rule(pick=picks, reverses=st.booleans())
    def edit_the_corpus(self, pick, reverses):
        run, step, path = self.checkpoint(pick)
        name = next(iter(json.loads(info(run)["tags"]["data.train.fingerprint"])))
        old = self.texts[name]
        seed = len(self.texts)
        more = random_chats(30, seed) if is_chat(name) else random_documents(30, seed, words=10)
        write_source(name, grown := (old[::-1] if reverses else old) + more)
        refused = lightning("validate", f"--ckpt_path={path}", "--trainer.logger=false", code=1)
        assert "corpus has changed" in refused.stderr
        write_source(name, old)
        self.texts[new := f"{name}{len(self.texts)}"] = grown
        flags = ["--stages=null", f"--data.train={write_source(new, grown)}"]
        flags += [f"--ckpt_path={path}", f"--trainer.max_steps={step + 4}"]
        self.fit(*flags, parent=(run, step, True))

    def lineage(self, run, until=None):
        """Each run that led here, with its rows in order, and whether its steps count in ours."""
        steps, scored = reading(run)
        rows = [row for step in sorted(steps) if step <= (until or step) for row in steps[step]]
        own = [(rows, scored, True)]
        if not (parent := self.parents[run]):
            return own
        return [(r, s, counts and parent[2]) for r, s, counts in self.lineage(*parent[:2])] + own

    @invariant()
    def no_window_comes_twice_before_the_rest_and_none_is_skipped(self):
        for run in self.parents:
            read, windows, held = defaultdict(Counter), {}, ""
            for rows, scored, _ in self.lineage(run):
                held += scored
                for name, row in rows:
                    if is_chat(name):
                        kept = [a for _, a in self.texts[name] if a not in answers_in(held)]
                        counts = read[name, len(row)]
                        counts.update(answers_in("".join(map(chr, row))))
                        times = [counts[answer] for answer in windows.setdefault(name, kept)]
                        assert max(times) - min(times) <= 1 and sum(times) == counts.total()
                        continue
                    tokens = sum(len(t) + 1 for t in self.texts[name] if t not in held)
                    tokens = windows.setdefault(name, tokens)
                    counts = read[name, len(row)]
                    counts[tuple(row)] += 1
                    if (times := counts[tuple(row)]) > 1:
                        assert len(counts) == (tokens - 1) // len(row)
                        assert min(counts.values()) == times - 1 or len(set(counts.values())) == 1

    @invariant()
    def nothing_that_was_read_is_validated_on(self):
        for run in self.parents:
            *_, (_, scored, _) = lineage = self.lineage(run)
            assert not any(curve(run, "val/overlap").values())
            passages = {scored[at : at + 12] for at in range(len(scored) - 11)}
            for rows, _, _ in lineage:
                texts = ["".join(map(chr, row)) for _, row in rows]
                assert set(answers_in(scored)).isdisjoint(answers_in(" ".join(texts)))
                assert not any(t[at : at + 12] in passages for t in texts for at in (0, 4))

    @invariant()
    def tokens_are_counted_truly_and_what_was_started_from_is_kept(self):
        assert all(path.is_file() for path in self.kept)
        for run in self.parents:
            if counted := curve(run, "train/tokens"):
                lineage = self.lineage(run, max(counted))
                tokens = sum(len(row) for rows, _, counts in lineage if counts for _, row in rows)
                assert counted[max(counted)] == tokens


@pytest.mark.slow
def test_any_chain_of_moves_keeps_the_promises():
    seeded = settings(
        max_examples=int(os.environ.get("LILM_TEST_CHAINS", 6)),
        stateful_step_count=7,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Research, settings=seeded)
