"""A run that began under earlier readers goes on with the tokens that they gave."""

from contextlib import suppress

from lilm_lightning.data.read.columns import BadLabels, OnceMisread
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.corpus import Corpus
from lilm_lightning.data.tokens.preparation import prepare_corpus
from lilm_lightning.data.tokens.tokenizer import Tokenizer


class _WithoutLabels(Source):
    readers_version = 1


class _WithoutPromptStarts(Source):
    readers_version = 2


def prepare_as_before(
    name: str,
    source: Source,
    role: str,
    tokenizer: Tokenizer,
    expected: str | None,
    *,
    is_format_1: bool = False,
    notes: list[str] | None = None,
) -> Corpus:
    """`expected` is the fingerprint that it had, which a run of format 1 did not record.

    If no reader gives that any more, the result is today's.
    """

    def prepared(source: Source) -> Corpus:
        return prepare_corpus(name, source, role, tokenizer, expected)

    if not (expected or is_format_1):
        return prepared(source)
    fault = f"the labels of {source.shown} are ignored, as they were when the run began."
    fix = "A new run from model.init_from follows them."
    try:
        corpus = prepared(source)
        if corpus.fingerprint == expected or corpus.is_templated or not corpus.has_labels:
            return corpus
    except OnceMisread as error:
        if not isinstance(error, BadLabels):
            fault, fix = f"{source.shown} is misread, as it was when the run began.", str(error)
    for kind in _WithoutLabels, _WithoutPromptStarts:
        with suppress(OnceMisread):
            corpus = prepared(kind(**vars(source)))
            if expected in (None, corpus.fingerprint):
                if kind is _WithoutLabels and notes is not None:
                    notes.append(f"warning: {fault} {fix}")
                return corpus
    return prepared(source)
