"""Reading batches ahead changes nothing but the wait."""

import threading
import time
from contextlib import nullcontext
from itertools import count, islice

import numpy as np
import pytest
import torch

from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.batches.read_ahead import BATCHES_AHEAD, THREAD_NAME, read_ahead
from lilm_lightning.data.tokens.corpus import TokenFile
from lilm_lightning.errors import Stopped, UserError
from tests.data.corpora import documents, finish, start_python, write
from tests.data.test_datamodule import Recorder, trainer


def readers():
    return [thread for thread in threading.enumerate() if thread.name == THREAD_NAME]


def test_reads_that_end_in_reverse_come_in_order():
    done = [threading.Event() for _ in range(BATCHES_AHEAD)]

    def read(number):
        assert all(later.wait(30) for later in done[number + 1 :])
        done[number].set()
        return number

    assert list(read_ahead(read, range(BATCHES_AHEAD))) == list(range(BATCHES_AHEAD))


def test_only_so_many_are_read_ahead():
    asked = []
    batches = read_ahead(asked.append, count())
    list(islice(batches, 3))
    batches.close()
    assert sorted(asked) == list(range(3 + BATCHES_AHEAD))
    assert not readers()


def test_an_error_waits_for_its_turn():
    batches = read_ahead(lambda number: 6 // (3 - number), count())
    assert list(islice(batches, 3)) == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert not readers()


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_loaders_have_several_reads_in_flight(split, monkeypatch):
    source = write("a.jsonl", documents(200))
    data = LilmDataModule(source, val_fraction=0.2, seq_len=16, batch_size=2)
    data.prepare()
    loader = data.train_dataloader() if split == "train" else data.val_dataloader()
    read, arrivals, four = TokenFile.read, count(), threading.Barrier(4, timeout=30)

    def read_together(*arguments):
        if next(arrivals) < 4:
            four.wait()
        return read(*arguments)

    monkeypatch.setattr(TokenFile, "read", read_together)
    assert len(list(islice(loader, 5))) == 5


@pytest.mark.parametrize("error", [None, Stopped(15), ValueError()])
def test_no_reader_outlives_a_fit(error, monkeypatch):
    read, is_ending = TokenFile.read, threading.Event()

    class Ending(Recorder):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                for reader in readers():
                    reader.join()
                monkeypatch.setattr(TokenFile, "read", slow_read)
            if self.global_step == 3:
                assert readers()
                is_ending.set()
                if error:
                    raise error

    def slow_read(*arguments):
        assert is_ending.wait(30)
        time.sleep(0.05)
        return read(*arguments)

    data = LilmDataModule(write("a.jsonl", documents(20)), val_fraction=0, seq_len=16)
    with pytest.raises(type(error)) if error else nullcontext():
        trainer(max_steps=3).fit(Ending(), data)
    assert not readers()


def test_damage_that_only_a_later_step_would_read_does_not_stop_a_run(monkeypatch):
    (np.arange(9000, dtype="<u2") % 251).tofile("a.bin")
    data = LilmDataModule("a.bin", val_fraction=0, seq_len=8, batch_size=1)
    _, window = data.plan.segment(5).place(5, 0)
    expected = [data.train_batch(step)["inputs"] for step in range(4)]
    read = TokenFile.read

    def damaged(file, start, count):
        return read(file, start, count) + np.uint16(999 * (start == 8 * window))

    monkeypatch.setattr(TokenFile, "read", damaged)
    trainer(max_steps=4).fit(model := Recorder(), data)
    assert torch.equal(torch.cat(model.trained), torch.cat(expected))
    with pytest.raises(UserError, match=f"a.bin, position {8 * window}: token id"):
        trainer(max_steps=9).fit(Recorder(), data)


def test_a_read_that_never_returns_does_not_keep_a_process_alive():
    code = """
import threading
from lilm_lightning.data.batches import read_ahead as module
module._SECONDS_TO_FINISH = 0.1
batches = module.read_ahead(lambda n: threading.Event().wait() if n else "first", range(3))
print(next(batches))
batches.close()
"""
    assert finish(start_python(code))[0] == "first\n"
