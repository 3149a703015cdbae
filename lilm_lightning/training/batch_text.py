"""What `lightning inspect` prints: the text of one step's batch, with the place of each row."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lilm_lightning.callbacks.step_counting import planned_steps
from lilm_lightning.data import History, LilmDataModule, Source
from lilm_lightning.data.batches.loaders import rows_of
from lilm_lightning.data.batches.selection import Selection, document_starts, documents
from lilm_lightning.data.tokens.preparation import prepare_corpus
from lilm_lightning.data.tokens.tokenizer import Ids
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.start.request import Request
from lilm_lightning.training.build import build_data, settle_length


def describe_batch(request: Request, step: int) -> Iterator[str]:
    data = build_data(request)
    settle_length(request, data)
    history = _history(request, data, step)
    segment = history.segment(step - 1)
    places = [segment.place(step - 1, row) for row in range(segment.batch_size)]
    texts = {
        number: _open(data, history, segment.names[number], segment.contents[number])
        for number in {number for number, _ in places}
    }
    starts = {number: document_starts(text.corpus) for number, text in texts.items()}
    speller = Tokenizer.from_str(data.tokenizer.to_json())  # Ours leaves control tokens out.
    legend = ". What is scored stands behind >" * any(text.is_packed for text in texts.values())
    yield f"Step {step:,}: {segment.batch_size:,} rows of {segment.seq_len:,} tokens{legend}"
    for row, (number, window) in enumerate(places, 1):
        text, first = texts[number], window * segment.seq_len
        if text.is_packed:
            rows = rows_of(segment.reads(number), text, segment.seq_len)
            spans = rows.spans_of(window)
            used = sum(stop - start - 1 for start, stop, *_ in spans)
            yield f"\nRow {row}: {segment.names[number]}, {used:,} tokens of {rows.packing.unit}s"
            for start, stop, new, _ in spans:
                document = starts[number].searchsorted(text.in_corpus(start), "right")
                yield f"  --- {rows.packing.unit} {document:,} ---"
                is_scored = np.arange(start, stop) >= new
                if rows.packing.unit == "conversation":
                    is_scored = text.loss_mask(start, stop)
                yield from _marked(text.read(start, stop), is_scored, speller)
            continue
        ids, position = text.read(first, first + segment.seq_len + 1), text.in_corpus(first)
        document = starts[number].searchsorted(position, "right")
        is_counted = text.corpus.documents is not None
        place = f"token {position:,}" + (f", in document {document:,}" if is_counted else "")
        yield f"\nRow {row}: {segment.names[number]}, from {place}"
        for start, stop in documents(ids, data.tokenizer):
            if ids[start] == data.tokenizer.eot_id:
                yield "  --- a new document ---"
            shown = printable(data.tokenizer.decode(ids[start:stop]), keep_newlines=True)
            # Behind a bar, so that no text can pass for one of our lines.
            yield from (f"  | {line}" for line in shown.split("\n") if shown)


def _marked(ids: Ids, loss_mask: NDArray[np.bool_], speller: Tokenizer) -> Iterator[str]:
    tokens = zip(ids.tolist(), loss_mask, strict=True)
    for is_scored, run in groupby(tokens, lambda pair: pair[1]):
        spelt = speller.decode([token for token, _ in run], skip_special_tokens=False)
        shown = printable(spelt, keep_newlines=True)
        mark = ">" if is_scored else "|"
        yield from (f"  {mark} {line}" for line in shown.strip("\n").split("\n"))


def _history(request: Request, data: LilmDataModule, step: int) -> History:
    """The record of what the step has read, or the plan of what it will read."""
    past, checkpoint = data.inherited or History(), request.checkpoint
    trainer = request.settings.trainer
    if step < 1:
        raise UserError(f"--step is {step}, but steps count from 1.")
    if step > past.step:
        if step > (steps := planned_steps(trainer["max_steps"], trainer["max_epochs"], data)):
            raise UserError(f"--step is {step}, but the run has {steps:,} steps.")
        return data.plan
    is_known = any(segment.start < step for segment in past.segments)
    # A history that was worked out from a branch's settings says nothing of its parent's steps.
    run = checkpoint.run if checkpoint and not checkpoint.history else None
    if run and run.settings().get("ckpt_path"):
        is_known = is_known and step >= next((row.step for row in run.metrics.rows()), 0)
    if not is_known:
        raise UserError(
            f"An earlier release took step {step} and did not record what it read.\n"
            "Inspect the run that took it, with its data in place."
        )
    return past


def _open(data: LilmDataModule, history: History, name: str, content: str) -> Selection:
    fingerprint = content.partition("/")[0]
    known = history.sources.get(fingerprint)
    # The source that the user names now comes first, as the files may have moved.
    given = [stage.train[name] for stage in data.timeline.stages if name in stage.train]
    problem = "its text has changed"
    for source in [*given[:1], *([Source(**known)] if known else [])]:
        try:
            corpus = prepare_corpus(name, source, "train", data.tokenizer, fingerprint)
        except UserError as error:
            problem = str(error).rstrip(".")
            continue
        if corpus.fingerprint == fingerprint:
            return Selection(corpus, **history.divisions[fingerprint].train)
    raise UserError(f"Cannot show the source {name}: {problem}.\nRestore the files.")
