import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lilm_lightning.data.batches.bin_packing import assign_rows


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from([1, 7, 64, 3000]))
def test_no_row_overflows_is_empty_or_could_join_another(data, size):
    lengths = np.array(data.draw(st.lists(st.integers(1, size), min_size=1, max_size=400)))
    used = np.sort(np.bincount(assign_rows(lengths, size), lengths))
    assert used[0] >= 1 and used[-1] <= size
    assert len(used) == 1 or used[0] + used[1] > size


@pytest.mark.parametrize(
    ("low", "high", "size"), [(20, 512, 512), (140, 200, 512), (30, 900, 2048), (50, 9000, 32768)]
)
def test_rows_are_nearly_full(low, high, size):
    lengths = np.random.default_rng(0).integers(low, high, 3000)
    assert lengths.sum() / (assign_rows(lengths, size).max() + 1) / size > 0.97


def test_the_rows_stay_what_checkpoints_have_counted():
    lengths = np.arange(24) * 7 % 19 + 1
    rows = [6, 3, 2, 6, 6, 2, 6, 5, 0, 4, 1, 7, 5, 3, 6, 5, 1, 6, 0, 7, 3, 4, 6, 4]
    assert assign_rows(lengths, 32).tolist() == rows
