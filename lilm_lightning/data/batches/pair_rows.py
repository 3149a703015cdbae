"""Pack preference pairs into rows. A pair's two sides lie next to each other in one row.

In the token cache a pair is two sequences with the same prompt. Only the chosen answer is marked
there, so that everything else reads a pair as the conversation that was preferred.
"""

import numpy as np

from lilm_lightning.data.batches.bin_packing import assign_rows
from lilm_lightning.data.batches.conversation_rows import (
    ConversationRows,
    Packing,
    last_answers,
    packed_once,
)
from lilm_lightning.data.batches.selection import EvalText


def pair_rows(text: EvalText, seq_len: int) -> ConversationRows:
    """Pack the pairs that fit a row. Sequences 0, 2, 4... of a row are the chosen ones."""
    return packed_once(_packed, text, seq_len)


def _packed(text: EvalText, seq_len: int) -> ConversationRows:
    starts, answers, stops = last_answers(text).T
    is_marked = answers < stops
    chosen = np.flatnonzero(is_marked[:-1] & ~is_marked[1:])
    sides = np.column_stack([chosen, chosen + 1])
    lengths = (stops - starts - 1)[sides].sum(axis=1)
    fits = lengths <= seq_len
    rows = assign_rows(lengths[fits], seq_len)
    sides = sides[fits][rows.argsort(kind="stable")]
    new = starts[sides] + (answers - starts)[sides[:, :1]]
    spans = np.stack([starts[sides], stops[sides], new, stops[sides] - new], axis=-1).reshape(-1, 4)
    edges = 2 * np.r_[0, np.bincount(rows).cumsum()]
    packing = Packing(
        seq_len,
        rows=len(edges) - 1,
        conversations=len(starts) // 2,
        tokens=int(lengths[fits].sum()),
        scored_tokens=int((stops[sides] - new).sum()),
        longest=int(lengths.max(initial=0)),
        too_long=int((~fits).sum()),
        unscored=len(starts) // 2 - len(chosen),
        unit="pair",
    )
    return ConversationRows(text, spans, edges, packing, obeys_mask=False)
