"""The progress bar."""

import sys
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from lilm_lightning.callbacks.step_counting import data_of, logs_step

_SECONDS_BETWEEN_LINES = 30


class StepProgress(ProgressBar):
    """Step, stage, loss, speed and time left: a bar in a terminal, and some lines in a log."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm[Any] | None = None
        self._last_line = -float("inf")

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step
        if self._enabled and sys.stderr.isatty():
            self._bar = tqdm(
                total=trainer.max_steps,
                initial=trainer.global_step,
                bar_format="{desc} |{bar}|",
                dynamic_ncols=True,
            )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._enabled:
            return
        now, step = time.monotonic(), trainer.global_step
        # Each stage has a pace of its own.
        self._first_step = max(self._first_step, data_of(trainer).timeline.after(step - 1).start)
        if self._bar is not None:
            # The loss of any other step would make the host wait for a GPU.
            if pl_module.device.type == "cpu" or logs_step(trainer, step):
                self._bar.set_description_str(self._describe(trainer), refresh=False)
            self._bar.update()
        elif now - self._last_line > _SECONDS_BETWEEN_LINES or step == trainer.max_steps:
            self._last_line = now
            print(self._describe(trainer), file=sys.stderr, flush=True)
        if step == self._first_step + 1:
            # The first step compiles and warms up, so it says little about the rest.
            self._second_started = now

    def _describe(self, trainer: Trainer) -> str:
        metrics, step = trainer.callback_metrics, trainer.global_step
        parts = [f"step {step}/{trainer.max_steps}"]
        if stage := data_of(trainer).timeline.after(step - 1).name:
            parts.append(f"stage {stage}")
        for key, form in (
            ("train/loss", "loss {:.3f}"),
            ("train/reward", "reward {:.3f}"),
            ("train/margin", "margin {:.3f}"),
            ("val/loss", "last val {:.3f}"),
            ("val/answer_loss", "answers {:.3f}"),
            ("perf/tokens_per_second", "{:,.0f} tokens/s"),
        ):
            if key in metrics:
                parts.append(form.format(float(metrics[key])))
        if (timed := step - self._first_step - 1) > 0:
            pace = (time.monotonic() - self._second_started) / timed
            parts.append(f"{tqdm.format_interval(pace * (trainer.max_steps - step))} left")
        return "  ".join(parts)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), **kwargs)
