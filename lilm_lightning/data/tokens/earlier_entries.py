"""Which of the cache entries that version 0.1 made can still be trusted.

It ignored labels, took a bare quote for the start of a field, read whatever stood in for a file,
and did not count the text that a tokenizer loses. The readers after it, of version 2, read text as
today's do, but dropped the token that starts a labelled prompt.
"""

from contextlib import closing

from lilm_lightning.data.read.files import DataFile, describe_file
from lilm_lightning.data.read.outages import FetchError
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.chunks import read_chunks
from lilm_lightning.data.tokens.corpus import Corpus
from lilm_lightning.data.tokens.tokenizer import Tokenizer
from lilm_lightning.errors import UserError

#: Part of the keys of newer entries. Raise it whenever the same input would give other tokens.
READERS_VERSION = 3
_LARGEST_STAND_IN = 1 << 16


def were_read_right(files: list[DataFile], source: Source, tokenizer: Tokenizer) -> bool:
    """For shards of text. Today's refusals come at a file's start, so that is read again."""
    if not tokenizer.covers_all_text or any(file.format == "csv" for file in files):
        return False
    for file in files:
        if not file.is_remote or (file.size and file.size < _LARGEST_STAND_IN):
            try:
                with closing(read_chunks([file], source, tokenizer)) as chunks:
                    next(chunks, None)
            except FetchError:
                continue
            except UserError:
                return False
    return True


def may_serve_unchecked(corpus: Corpus, source: Source) -> bool:
    """For what a URL gave, when its server cannot be asked."""
    if not corpus.is_text:
        return all(file.shown for file in corpus.stream.files)  # token files, and not tables
    is_csv = describe_file(source.path, source, None, "").format == "csv"
    is_undivided = source.separator is not None and corpus.documents == 1
    return corpus.tokenizer.covers_all_text and not is_csv and not is_undivided
