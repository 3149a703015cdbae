"""Setting up the data and the model for the weights that a run starts with.

The command line and a plain Trainer both come here, so they set up alike. The data takes on the
weights' tokenizer and history. The model is checked against both, and then given its values.
"""

from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.vocabulary import PREFIX, VocabularyGrowth
from lilm_lightning.data import History, LilmDataModule
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.model.lora import initial_adapters
from lilm_lightning.optim.shards import shard_like


class StartingPoint:
    """New weights, first weights (`source`), or a checkpoint to resume (`source` and `resumes`).

    Args:
        source: The saved weights, if there are any.
        resumes: Whether the run goes on at their step, and does not count from 0.
        history: What weights without a `source` have read, as after an earlier `fit`.
        data: The data module, if it is already set up for these weights.
        vocab_size: Of new weights, before any chat tokens. By default, the tokenizer's.
    """

    def __init__(
        self,
        source: Checkpoint | None = None,
        resumes: bool = False,
        history: History | None = None,
        data: LilmDataModule | None = None,
        vocab_size: int = 0,
    ) -> None:
        self.source, self.resumes, self._history = source, resumes, history
        #: How the vocabulary gains chat tokens. `set_up_model` works it out.
        self.growth = VocabularyGrowth(LilmConfig())
        #: Loaded in place of the resumed checkpoint's own weights, such as their average.
        self.other_weights: dict[str, torch.Tensor] | None = None
        self._data, self._vocab_size = data, vocab_size

    def __deepcopy__(self, _: Any) -> Self:
        """Share it with a copy of the module, such as WeightAveraging makes."""
        return self

    def is_checkpoint(self, saved: Checkpoint) -> bool:
        """Tell whether it resumes from that very checkpoint."""
        if not (self.resumes and self.source):
            return False
        return (self.source.step, self.source.history_state) == (saved.step, saved.history_state)

    def set_up_data(self, data: LilmDataModule, *, scores_only: bool = False) -> None:
        """Give the data the weights' tokenizer and history. Doing so twice changes nothing.

        With `scores_only`, the training text is not needed, and is not looked for.
        """
        if self._data is data:
            return
        source = self.source
        if source and source.kind in ("run", "imported"):
            _use_saved_tokenizer(data, source)
        if source and self.resumes:
            data.resume_from(source.history_to_resume(data, scores_only=scores_only))
        elif source:
            _match_tokenizer(data, source)
            data.resume_from(source.history_for_new_run(data, scores_only=scores_only))
        elif self._history or data.inherited:
            data.resume_from(self._history and self._history.for_new_run())
        self._data = data

    def set_up_model(
        self, model: LilmModel, data: LilmDataModule, *, reads_weights: bool = True
    ) -> None:
        """Check the model against the data and the weights, and set it to the starting step.

        Without `reads_weights`, first weights are checked by their config, and not downloaded.
        """
        _require_model_fits_data(model.config, data)
        source = self.source
        step = source.step if source and self.resumes else 0
        rows = source.vocab_size if source else self._vocab_size
        self.growth = VocabularyGrowth.of(model.config, data, rows)
        if source and reads_weights and not self.resumes:
            source.weights_for(self.growth.model_before(model))
        elif source:
            source.require_same_architecture(self.growth.config_before)
        if source:
            self.growth.require_trained(model)
        model.head_rows = self.growth.old_rows if self.growth.is_pending(step) else None

    def set_up_without_data(self, model: LilmModel) -> None:
        """Take rows beyond those of the first weights to be chat tokens, until the data is here."""
        size = model.config.vocab_size
        rows = self.source.vocab_size if self.source else 0
        self.growth = VocabularyGrowth(model.config, range(rows if 0 < rows < size else size, size))

    @torch.no_grad()
    def initialise(self, model: LilmModel, device: torch.device, seed: int) -> None:
        """Give a model on the meta device its storage and first values, after any sharding."""
        model.to_empty(device=device)
        before = self.growth.model_before(model)
        if self.source and not self.resumes:
            initial = iter(self.source.weights_for(before).items())
        else:
            initial = before.initial_weights(torch.Generator().manual_seed(seed))
        state = model.state_dict()
        for name, weight in chain(self.growth.grown(initial), initial_adapters(model, seed)):
            state[name].copy_(shard_like(weight.to(state[name].dtype), state[name]))

    def load(self, checkpoint: dict[str, Any], model: LilmModel, data: LilmDataModule) -> None:
        """Fit the checkpoint to be resumed to the model, and the model's config to its stage."""
        step = checkpoint["global_step"]
        checkpoint["state_dict"] = self.other_weights or checkpoint["state_dict"]
        self.growth.grow_checkpoint(checkpoint)
        if data.timeline.ends:
            # A validation that the run still owes belongs to the checkpoint's stage.
            model.reconfigure(replace(model.config, **data.timeline.after(step - 1).model))

    def save(
        self,
        checkpoint: dict[str, Any],
        config: LilmConfig,
        data: LilmDataModule,
        counts: dict[str, Any],
    ) -> None:
        """Add what the next start needs to a checkpoint: the config, tokenizer and history."""
        if self.growth.is_pending(checkpoint["global_step"]):
            config = replace(config, vocab_size=self.growth.old_rows)
            self.growth.shrink_checkpoint(checkpoint)
        Checkpoint.complete(checkpoint, asdict(config), data, **counts)

    def after_training(self, history: History | None) -> "StartingPoint":
        """Return where a later `fit` of the same module starts, once it has read `history`."""
        later = StartingPoint(history=history)
        later.growth = self.growth
        return later


def merge_adapters(checkpoint: dict[str, Any], model: LilmModel) -> None:
    """Leave a plain model in a checkpoint's state_dict, so that no reader need know of adapters.

    Merging rounds, so an exact resume needs what it has replaced. That goes under `tuning`.
    """
    state = checkpoint["state_dict"]
    if not model.tuning or any(weight is None for weight in state.values()):
        return  # Under FSDP only the first rank has the weights.
    checkpoint["state_dict"] = merged = model.merged(state, PREFIX)
    unmerged = {key: weight for key, weight in state.items() if merged.get(key) is not weight}
    checkpoint["tuning"] = {"settings": model.tuning, "unmerged": unmerged}


def restore_adapters(checkpoint: dict[str, Any], model: LilmModel, seed: int) -> bool:
    """Undo `merge_adapters`, and say whether the checkpoint trained what this model trains.

    If it did not, the model goes on from the merged weights, and any adapters start anew.
    """
    saved = checkpoint.get("tuning", {"settings": {}, "unmerged": {}})
    is_same: bool = saved["settings"] == model.tuning
    new = {PREFIX + name: weight for name, weight in initial_adapters(model, seed)}
    checkpoint["state_dict"] = checkpoint["state_dict"] | (saved["unmerged"] if is_same else new)
    return is_same


def _use_saved_tokenizer(data: LilmDataModule, source: Checkpoint) -> None:
    """Use the saved tokenizer, which spares a download or a training, if it is the one named."""
    saved, settings = source.tokenizer, source.settings["data"]
    named = settings.get("tokenizer", "bytes")
    # One that came with the first weights outlives their folder. Any other file may be edited.
    came_along = source.imported_type or named == source.settings["model"].get("init_from")
    is_same = named == data.tokenizer_setting and (came_along or not Path(named).exists())
    if not is_same:
        given = data.tokenizers.first
        if own := source.tokenizer_for(given):
            saved = own
        else:
            source.require_same_tokenizer(given.fingerprint)
    data.use_tokenizer(saved)
    template = data.tokenizers.template
    is_saved_template = saved.chat and template == settings.get("chat_template")
    if template and is_saved_template and not Path(template).expanduser().exists():
        data.tokenizers.template = None


def _match_tokenizer(data: LilmDataModule, weights: Checkpoint) -> None:
    """Make the data's first tokenizer that of the weights, with or without the chat tokens."""
    given = data.tokenizers.first
    if own := weights.tokenizer_for(given):
        has_them_already = given.chat and given.fingerprint == own.fingerprint
        if not has_them_already and own.state() != given.state():
            data.use_tokenizer(own)
        return
    # Weights without a tokenizer show their chat tokens only by their rows.
    if weights.vocab_size > given.vocab_size:
        data.tokenizers.ask_servers()
        if weights.vocab_size >= data.tokenizer.vocab_size > given.vocab_size:
            with suppress(UserError):
                weights.require_same_tokenizer(data.tokenizer.fingerprint)
                data.use_tokenizer(data.tokenizer)
    weights.require_same_tokenizer(data.tokenizers.first.fingerprint)


def _require_model_fits_data(config: LilmConfig, data: LilmDataModule) -> None:
    if (needed := data.tokenizer.vocab_size) > config.vocab_size:
        raise UserError(
            f"model.config.vocab_size is {config.vocab_size}, but the tokenizer has "
            f"{needed} entries.\nSet vocab_size to {needed}, or leave it out of the YAML."
        )
    for stage in data.timeline.stages:
        # Validation keeps to the first stage's length.
        length = max(stage.seq_len, data.seq_len)
        if length > (limit := replace(config, **stage.model).max_seq_len):
            raise UserError(
                f"{stage.key('data.seq_len')} is {length}, but model.config.max_seq_len is "
                f"{limit}.\nLower the first or raise the second."
            )
    if not data.timeline.ends:
        return
    with torch.device("meta"):
        model = LilmModel(config)
    for stage in data.timeline.stages:
        try:
            model.reconfigure(replace(config, **stage.model))
        except ValueError as error:
            raise UserError(f"{stage.key('model.config')}: {error}") from error
