"""Each use of a private name still has its effect, so that an upgrade of Lightning fails here."""

import ast
import inspect
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, Timer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

from lilm_lightning import lightning_private as private


class Toy(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.events = []
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.events.append(batch_idx + 1)
        self.log("own", float(self.global_step + 1))
        self.manual_backward(self.weight.sum())
        self.optimizers().step()

    def validation_step(self, batch):
        self.events.append("validation")

    def train_dataloader(self):
        return DataLoader(range(100))

    def val_dataloader(self):
        return DataLoader(range(1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


class Points(DummyLogger):
    def __init__(self):
        super().__init__()
        self.points = {}

    def log_metrics(self, metrics, step=None):
        self.points[step] = metrics["own"]


def trainer(**settings):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    usual = dict.fromkeys(quiet, False) | {"num_sanity_val_steps": 0, "max_steps": 4}
    return Trainer(accelerator="cpu", **usual | settings)


def events_of(fitting, toy=None):
    toy = toy or Toy()
    fitting.fit(toy)
    return toy.events


def resumed_at(step, steps, **settings):
    def begin(fitting, _):
        private.set_step(fitting, step)
        private.run_as_one_epoch(fitting, steps)

    ending = {"on_train_end": lambda _, module: module.events.append("end")}
    return trainer(callbacks=LambdaCallback(on_fit_start=begin, **ending), **settings)


def test_set_step():
    fitting = trainer(limit_val_batches=0)
    private.set_step(fitting, 3)
    assert len(events_of(fitting)) == 1 and fitting.global_step == 4


def test_run_as_one_epoch():
    fitting = resumed_at(2, 6, logger=(logger := Points()), log_every_n_steps=2)
    assert events_of(fitting) == [3, 4, 5, 6, "validation", "end"]
    assert fitting.max_steps == fitting.num_training_batches == 6
    assert logger.points == {4: 4, 6: 6}


def test_leave_signals_alone():
    class Note(Callback):
        def on_train_start(self, *_):
            self.handler = signal.getsignal(signal.SIGTERM)

    fitting = trainer(callbacks=(note := Note()))
    advance = inspect.getsource(fitting.fit_loop.epoch_loop.advance)
    assert "self._broadcast_sigterm_tensor()" in advance
    private.leave_signals_alone(fitting)
    events_of(fitting)
    assert note.handler is signal.getsignal(signal.SIGTERM)


@pytest.mark.parametrize(("step", "left"), [(3, [4, "validation"]), (4, [])])
def test_validate_first(step, left):
    private.validate_first(fitting := resumed_at(step, 4))
    assert events_of(fitting) == ["validation", *left, "end"]


def test_dump_checkpoint():
    events_of(fitting := trainer())
    fitting.save_checkpoint("saved.ckpt", weights_only=False)
    assert repr(private.dump_checkpoint(fitting)) == repr(torch.load("saved.ckpt"))


def test_check_time_alone():
    fitting = trainer(callbacks=(timer := Timer(timedelta(microseconds=1))))
    private.check_time_alone(timer)
    sent = []
    fitting.strategy.broadcast = lambda value, src=0: sent.append(value) or value
    assert events_of(fitting)[:2] == [1, "validation"]
    assert not any(isinstance(value, bool) for value in sent)


def test_shard_over():
    strategy = ModelParallelStrategy()
    private.shard_over(strategy, 3)
    with pytest.raises(RuntimeError, match="data_parallel_size=3"):
        try:
            trainer(strategy=strategy, devices=1).strategy.setup_environment()
        finally:
            torch.distributed.destroy_process_group()


def test_every_function_has_its_test():
    tree = ast.parse(inspect.getsource(private))
    names = {node.name.lstrip("_") for node in tree.body if isinstance(node, ast.FunctionDef)}
    assert {name for name in names if f"test_{name}" not in globals()} == set()


def private_names_in(source, lightnings):
    """Attributes that the file reads or sets, but does not define for a class of its own."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("lightning"):
            yield from (alias.name for alias in node.names if alias.name.startswith("_"))
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            if node.attr in lightnings and not is_own:
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from lightnings & inherited_names_used(node, tree)


def inherited_names_used(definition, tree):
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("lightning"):
            exec(ast.unparse(node), imported)
    bases = [imported[b.id] for b in definition.bases if getattr(b, "id", None) in imported]
    used = {getattr(n, "attr", None) or getattr(n, "name", None) for n in ast.walk(definition)}
    theirs = [kind for base in bases for kind in base.__mro__ if "lightning" in kind.__module__]
    return used & {name for kind in theirs for name in defined_names(inspect.getsource(kind))}


def defined_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def test_no_other_file_touches_a_private_name():
    theirs = Path(inspect.getfile(Trainer)).parents[1]
    folders = ("trainer", "loops", "core", "strategies", "callbacks", "plugins", "loggers")
    files = [path for folder in folders for path in (theirs / folder).rglob("*.py")]
    names = {
        name for path in [*files, theirs / "cli.py"] for name in defined_names(path.read_text())
    }
    names = {name for name in names if name.startswith("_") and not name.endswith("__")}
    names |= {"fit_loop", "epoch_loop", "validate_loop", "test_loop"}
    ours = Path(private.__file__)
    assert {"fit_loop", "_signal_connector"} <= set(private_names_in(ours.read_text(), names))
    found = {
        f"{path.name}: {name}"
        for path in ours.parent.rglob("*.py")
        if path != ours and "lightning." in (text := path.read_text()).replace("lilm_lightning", "")
        for name in private_names_in(text, names)
    }
    assert found == set()
