import pickle
import random
import warnings
from dataclasses import replace
from itertools import islice

import jsonargparse
import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from lilm_lightning.data import LilmDataModule, Source
from lilm_lightning.errors import UserError
from tests.data.corpora import byte_stream, documents, windows_per_epoch, write

TEXTS = documents(20)


@pytest.fixture
def corpus():
    return write("a.jsonl", TEXTS)


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch["inputs"])
        return self.weight.square()

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(
        accelerator="cpu", num_sanity_val_steps=0, **dict.fromkeys(quiet, False), **options
    )


def test_an_epoch_is_every_window_once_and_batches_run_across_its_end(corpus):
    data = LilmDataModule(train=corpus, val_fraction=0, seq_len=50, batch_size=6)
    stream, count = byte_stream(TEXTS), windows_per_epoch(data)
    windows = sorted(stream[start : start + 51] for start in range(0, len(stream) - 50, 50))
    assert count == len(windows) and count % 6
    batches = [data.train_batch(step) for step in range(count)]
    inputs, targets = (torch.cat([b[key] for b in batches]) for key in ("inputs", "targets"))
    assert inputs.dtype == targets.dtype == torch.int64
    assert torch.equal(inputs[:, 1:], targets[:, :-1])
    for epoch in torch.cat([inputs, targets[:, -1:]], 1).split(count):
        assert sorted(epoch.tolist()) == windows
    assert data.epochs_per_source(count) == {"a": 6}


def test_the_batch_depends_on_the_seed_and_not_on_the_devices(corpus, monkeypatch):
    def rows_under(seed, world=1, micro=None):
        """Step 5 as the ranks' own loaders give it."""
        monkeypatch.setenv("PL_GLOBAL_SEED", str(seed))
        data = LilmDataModule(train=corpus, seq_len=16, batch_size=12, micro_batch_size=micro)
        data.setup("fit")
        loader = data.train_dataloader()
        shares = [replace(loader, rank=rank, world_size=world) for rank in range(world)]
        batches = [batch for share in shares for batch in islice(share, 5, 6)]
        return [tuple(row) for batch in batches for row in batch["inputs"].tolist()]

    whole = rows_under(0)
    assert len(set(whole)) == 12
    for world, micro in (1, 5), (2, None), (3, 3), (12, None):
        assert rows_under(0, world, micro) == whole
    assert len(set(rows_under(1)) & set(whole)) < 4


def test_a_plain_trainer_gets_whole_steps_and_resumes_in_place(corpus):
    data = LilmDataModule(train=corpus, seq_len=16, batch_size=10, micro_batch_size=4)
    model = Recorder()
    options = {"val_check_interval": 2, "check_val_every_n_epoch": None}
    with warnings.catch_warnings(record=True) as caught:
        first = trainer(max_steps=2, **options)
        first.fit(model, data)
    assert not [w for w in caught if "dataloader" in str(w.message).lower()]
    first.save_checkpoint("two.ckpt")
    trainer(max_steps=4, **options).fit(model, data, ckpt_path="two.ckpt")
    assert [len(rows) for rows in model.trained] == [10] * 4
    assert data.timeline.after(0).micro_batches(1) == [4, 3, 3]
    expected = [data.train_batch(step)["inputs"] for step in range(4)]
    assert torch.equal(torch.cat(model.trained), torch.cat(expected))
    assert len(model.validated) == 2 * len(data.val_dataloader())


def test_a_plain_trainer_runs_without_a_validation_split(corpus):
    model = Recorder()
    trainer(max_steps=2).fit(model, LilmDataModule(train=corpus, val_fraction=0, seq_len=8))
    assert (len(model.trained), model.validated) == (2, [])


def test_no_global_random_state_is_touched(corpus):
    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        )

    before = states()
    data = LilmDataModule(train=corpus, seq_len=16)
    next(iter(data.train_dataloader()))
    list(data.val_dataloader())
    assert states() == before


def test_a_prepared_module_can_be_sent_to_a_spawned_process(corpus):
    data = LilmDataModule(train=corpus, seq_len=16, tokenizer="bpe:300")
    batch = data.train_batch(3)
    copy = pickle.loads(pickle.dumps(data))
    assert torch.equal(copy.train_batch(3)["inputs"], batch["inputs"])
    assert copy.tokenizer.eot_id not in copy.tokenizer.encode("<|endoftext|>")


def test_a_mixture_keeps_its_shares_and_reports_its_epochs():
    train = [
        Source(write("x.txt", "x" * 1000), weight=3),
        {"path": write("y.txt", "y" * 100), "weight": 1},
    ]
    data = LilmDataModule(train=train, val_fraction=0, seq_len=10, batch_size=8)
    for step in range(20):
        assert (data.train_batch(step)["targets"][:, 0] == ord("x")).sum() == 6
    assert data.epochs_per_source(20) == {"x": 1.2, "y": 4}


@pytest.mark.parametrize("world", [1, 2, 3, 16])
@pytest.mark.parametrize("seq_len", [7, 64, 5000])
def test_evaluation_scores_each_token_once_with_ranks_in_step(corpus, world, seq_len):
    val = [corpus, write("short.txt", "café\n")]
    data = LilmDataModule(val=val, seq_len=seq_len, batch_size=48, micro_batch_size=5)
    loaders = [data.eval_loader("val", rank, world) for rank in range(world)]
    targets, sizes = [[], []], [0, 0]
    rounds = list(zip(*loaders, strict=True))
    assert len(rounds) == len(loaders[0]) == len(list(loaders[0]))
    for batches in rounds:
        assert len({(batch["source"], batch["inputs"].shape) for batch in batches}) == 1
        for batch in batches:
            assert len(batch["inputs"]) <= 5 and batch["inputs"].min() >= 0
            real = batch["targets"][batch["targets"] != -100]
            assert batch["text_bytes"] == (real != 256).sum()
            targets[batch["source"]] += real.tolist()
            sizes[batch["source"]] += batch["text_bytes"]
    assert targets == [byte_stream(TEXTS)[1:], list("café\n".encode())]
    assert sizes == [len("".join(TEXTS).encode()), 6]


def test_names_are_unique_and_safe_in_metric_keys():
    paths = ["a/web.jsonl.gz", "b/web.txt", "Café (1).txt", "books/*.txt", "日本語.txt", ".."]
    data = LilmDataModule(val=[*paths, "https://u:p@host/x.txt?key=1", Source("c", name="web-2")])
    names = ["web", "web-3", "Cafe_1", "books", "data", "data-2", "x", "web-2"]
    assert data.source_names("val") == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 0}, r"data\.seq_len"),
        ({"micro_batch_size": -1}, r"data\.micro_batch_size"),
        ({"val_fraction": 1}, r"data\.val_fraction"),
        ({"train": {"path": "a", "wieght": 1}}, "no option 'wieght'"),
        ({"train": {"weight": 1}}, "needs a path"),
        ({"train": ["a", Source("b", weight=1)]}, "every source, or to none"),
        ({"train": Source("a", weight=0)}, "positive"),
        ({"val": Source("a", weight=1)}, "only training sources"),
        ({"train": Source("a", max_tokens=0)}, "max_tokens"),
        ({"train": Source("a", encoding="klingon")}, "not a text encoding"),
        ({"train": Source("a", name="a/b")}, "name may hold"),
        ({"train": [Source("a", name="n"), Source("b", name="n")]}, "same name"),
    ],
)
def test_bad_settings_are_refused_on_construction(options, message):
    with pytest.raises(UserError, match=message):
        LilmDataModule(**options)


def test_a_short_corpus_and_an_indivisible_batch_are_refused(corpus):
    with pytest.raises(UserError, match=r"a\.jsonl gives \d+ .* needs 100001.*seq_len"):
        LilmDataModule(train=corpus, seq_len=100_000).prepare("fit")
    with pytest.raises(UserError, match=r"data\.train is not set"):
        LilmDataModule().prepare("fit")
    with pytest.raises(UserError, match=r"among 4 devices\. Use 8 or 12"):
        LilmDataModule(batch_size=10).require_divisible_batches(4)


@pytest.mark.parametrize(
    ("value", "names"),
    [
        ("a.txt", ["a"]),
        ("'c [1]/*.txt'", ["c_1"]),
        ("{path: a.txt, max_tokens: 1_000}", ["a"]),
        ('[a.txt, {path: b.csv, name: n, separator: "\\n"}]', ["a", "n"]),
    ],
)
def test_settings_parse_from_yaml_and_flags_and_dump_back(value, names):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(LilmDataModule, "data")
    config = parser.parse_string(f"data:\n  train: {value}\n  tokenizer: bpe:300")
    flag = parser.parse_args(["--data.train", value.strip("'"), "--data.tokenizer=bpe:300"])
    assert parser.parse_string(parser.dump(config)) == config == flag
    assert parser.instantiate(config).data.source_names("train") == names
