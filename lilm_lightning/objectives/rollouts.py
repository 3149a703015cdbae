"""Have the model answer a step's prompts, and pack its answers into rows to train on."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist

from lilm_lightning.data import IGNORE_INDEX, Batch
from lilm_lightning.data.batches.bin_packing import assign_rows
from lilm_lightning.data.batches.loaders import empty_batch, find_scored
from lilm_lightning.data.batches.prompt_rows import Prompt
from lilm_lightning.data.token_cache import digest
from lilm_lightning.data.tokens.chat_format import FinalAnswer, format_of
from lilm_lightning.model import LilmModel
from lilm_lightning.model.decoding import generate
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.objectives.context import Context

# A pass for one token takes a GPU as long for a thousand rows as for one.
_BATCH_SIZE = 1024
_BATCH_TOKENS = {"cuda": 2**18}


class Rollout(NamedTuple):
    prompt: Prompt
    #: What the model wrote, with the stop token if it came to one.
    tokens: list[int]
    has_ended: bool

    def text(self, context: Context) -> str:
        """The answer as a scorer gets it, without any reasoning."""
        return FinalAnswer(format_of(context.tokenizer), self.prompt.ids).extend(self.tokens)


def sample(
    context: Context,
    model: LilmModel,
    prompts: Sequence[Prompt],
    samples: int,
    max_new_tokens: int,
    temperature: float,
) -> list[Rollout]:
    """Draw so many answers to each prompt. They follow from the seed, the step and the row."""
    asked = [(prompt, number) for prompt in prompts for number in range(samples)]
    tokenizer, room = context.tokenizer, context.stage.seq_len + 1
    completions = generate(
        model,
        [prompt.ids for prompt, _ in asked],
        [min(max_new_tokens, room - len(prompt.ids)) for prompt, _ in asked],
        Sampling(temperature),
        stop_ids=tokenizer.stop_ids,
        vocab_size=tokenizer.vocab_size,
        seeds=[int(digest(context.seed, context.step, p.row, n), 16) for p, n in asked],
        batch_size=_BATCH_SIZE,
        batch_tokens=_BATCH_TOKENS.get(context.device.type, 2**15),
    )
    rollouts = [
        Rollout(prompt, new.tokens, new.tokens[-1] in tokenizer.stop_ids)
        for (prompt, _), new in zip(asked, completions, strict=True)
    ]
    if any(not each.has_ended and len(each.tokens) < max_new_tokens for each in rollouts):
        key = context.stage.key("data.seq_len")
        context.warn_once("cut", f"{key} cuts answers short of max_new_tokens. Raise it.")
    context.log("answer_length", [len(rollout.tokens) for rollout in rollouts])
    context.log("unended_answers", [not rollout.has_ended for rollout in rollouts])
    return rollouts


def pack(context: Context, rollouts: Sequence[Rollout], weights: Sequence[float]) -> Batch:
    """Make a batch whose targets are the answers. Every device must call this.

    `batch["weights"]` has each rollout's weight at its targets.
    """
    seq_len = context.stage.seq_len
    lengths = np.array([len(r.prompt.ids) + len(r.tokens) - 1 for r in rollouts], np.int64)
    rows = assign_rows(lengths, seq_len)
    count, context.tokens = _agree(context, int(rows.max(initial=0)) + 1, int(lengths.sum()))
    batch = empty_batch(count, seq_len, isolates=True)
    batch["weights"] = torch.zeros(count, seq_len, dtype=torch.float32)
    inputs, targets = batch["inputs"].numpy(), batch["targets"].numpy()
    documents, by_token = batch["documents"].numpy(), batch["weights"].numpy()
    targets[:], ends = IGNORE_INDEX, [0] * count
    for (prompt, tokens, _), weight, row in zip(rollouts, weights, rows.tolist(), strict=True):
        start, ids = ends[row], [*prompt.ids, *tokens[:-1]]
        ends[row] = end = start + len(ids)
        inputs[row, start:end] = ids
        targets[row, end - len(tokens) : end] = tokens
        by_token[row, end - len(tokens) : end] = weight
        documents[row, end:] += 1
    find_scored(batch)
    on_device = {k: v.to(context.device) for k, v in batch.items() if isinstance(v, torch.Tensor)}
    return cast(Batch, {**batch, **on_device})


def _agree(context: Context, rows: int, tokens: int) -> tuple[int, int]:
    """Give the rows that every device takes, as FSDP needs equally many, and all their tokens."""
    if dist.is_initialized():
        counts = torch.zeros(dist.get_world_size(), 2, dtype=torch.long, device=context.device)
        counts[dist.get_rank()] = counts.new_tensor([rows, tokens])
        dist.all_reduce(counts)
        rows, tokens = int(counts[:, 0].max()), int(counts[:, 1].sum())
    if context.is_compiled:  # Each size of micro-batch is compiled anew.
        power_of_two = 1 << (rows - 1).bit_length()
        rows += -rows % min(power_of_two, context.stage.micro_batch_size or power_of_two)
    return rows, tokens
