"""Text that the model writes at each validation, to show what its loss means."""

from typing import TYPE_CHECKING, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn

from lilm_lightning.atomic import write_text
from lilm_lightning.callbacks.recorder import Recorder
from lilm_lightning.data import Tokenizer
from lilm_lightning.data.tokens.chat_format import Answer, format_of
from lilm_lightning.data.tokens.continuation import Continuation
from lilm_lightning.data.tokens.prompts import document_start
from lilm_lightning.errors import UserError
from lilm_lightning.model.decoding import generate
from lilm_lightning.model.sampling import Sampling

if TYPE_CHECKING:
    from lilm_lightning.training.module import LilmModule


class Samples(Callback):
    """Continues each prompt, and writes artifacts/samples/step-N.txt and a table of the same.

    A model that has a chat template is asked each prompt as a user's message.
    """

    def __init__(self, recorder: Recorder, prompts: list[str], max_new_tokens: int) -> None:
        self._recorder = recorder
        self._prompts = prompts
        self._max_new_tokens = max_new_tokens

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        module = cast("LilmModule", pl_module)
        for tokenizer in {module.data.tokenizers.at(1), module.data.tokenizer}:
            self._plan(module, tokenizer)

    def _plan(self, module: "LilmModule", tokenizer: Tokenizer) -> tuple[list[Continuation], int]:
        """Return a row for each prompt, and how many tokens to add to them."""
        if self._max_new_tokens < 1:
            raise UserError(f"sample_tokens is {self._max_new_tokens}, but must be at least 1.")
        rows = [_row(tokenizer, text) for text in self._prompts]
        longest, limit = max(len(row.ids) for row in rows), module.config.max_seq_len
        if longest > limit:
            raise UserError(
                f"One of sample_prompts takes {longest} tokens, and model.config.max_seq_len is "
                f"{limit}.\nShorten it."
            )
        return rows, min(self._max_new_tokens, limit - longest + 1)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Before the scoring, whose end frees the weights that FSDP has gathered.
        module, run = cast("LilmModule", pl_module), self._recorder.run
        is_training = trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking
        is_sharded = isinstance(trainer.strategy, ModelParallelStrategy)
        if not (run and is_training and (trainer.is_global_zero or is_sharded)):
            return
        tokenizer = module.data.tokenizers.at(trainer.global_step)
        rows, count = self._plan(module, tokenizer)
        # The same draws at every step, so that what changes in the samples is the model.
        sampling = Sampling(temperature=0.8, seed=0)
        try:
            with trainer.precision_plugin.val_step_context():
                written = generate(
                    module.model,
                    [row.ids for row in rows],
                    count,
                    sampling,
                    # No rank may stop early, or FSDP would wait for it.
                    stop_ids=() if is_sharded else tokenizer.stop_ids,
                    vocab_size=tokenizer.vocab_size,
                )
        except FloatingPointError:  # The run has diverged, which its own check will report.
            return
        if not trainer.is_global_zero:
            return
        kind = "answer" if tokenizer.chat else "continuation"
        step = f"step-{trainer.global_step:07d}"
        table = [
            {"prompt": prompt, kind: row.extend(new.tokens)}
            for prompt, row, new in zip(self._prompts, rows, written, strict=True)
        ]
        sections = [f"--- prompt ---\n{s['prompt']}\n--- {kind} ---\n{s[kind]}\n" for s in table]
        write_text(run.artifacts / "samples" / f"{step}.txt", "\n".join(sections))
        run.write_table(f"samples-{step}", table)


def _row(tokenizer: Tokenizer, text: str) -> Continuation:
    if tokenizer.chat:
        chat_format = format_of(tokenizer)
        return Answer(chat_format, chat_format.prompt(text))
    return Continuation(tokenizer, document_start(tokenizer, text))
