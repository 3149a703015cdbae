from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from lilm_lightning.model import LilmModel
from lilm_lightning.model.documents import Documents
from lilm_lightning.model.ngrams import bigram_rows, guesses
from tests import golden

# So few kinds of token that long matches are common.
IDS = torch.randint(3, (6, 16), generator=torch.Generator().manual_seed(0))
LABELS = (torch.rand(6, 16, generator=torch.Generator().manual_seed(1)) < 0.15).cumsum(1)


def build(**options):
    torch.manual_seed(0)
    model = LilmModel(replace(golden.CONFIG, **{"bigram_rows": 11, "match_length": 3} | options))
    for table in model.lookups.parameters():
        table.data.normal_()
    return model.eval()


def searched(document, longest):
    """The guesses after a document's last token, by trying every length and place."""
    found = {}
    for length in range(min(longest, len(document)), 0, -1):
        for end in range(len(document) - 1, length - 1, -1):
            if document[end - length : end] == document[-length:]:
                found.setdefault(document[end], length)
    return [*map(list, found.items()), [0, 0], [0, 0]][:2]


@pytest.mark.parametrize("longest", [1, 2, 5])
@pytest.mark.parametrize("kinds", [2, 4, 12])
def test_guesses_are_those_of_a_plain_search(longest, kinds):
    generator = torch.Generator().manual_seed(kinds)
    ids = torch.randint(kinds, (8, 80), generator=generator)
    documents = Documents((torch.rand(8, 80, generator=generator) < 0.04).cumsum(1))
    found = torch.stack(guesses(ids, documents.is_first, longest), dim=-1).tolist()
    for row, starts, pairs in zip(ids.tolist(), documents.starts.tolist(), found, strict=True):
        assert pairs == [searched(row[start : t + 1], longest) for t, start in enumerate(starts)]


def test_a_boost_makes_the_guess_the_likeliest_token():
    model = build()
    model.lookups.gates.data.zero_()
    model.lookups.boosts.data[:] = 1000
    assert model(torch.tensor([[4, 9, 7, 4, 9]]))[0, 3:].argmax(-1).tolist() == [9, 7]


def test_the_hash_that_checkpoints_depend_on_stays_and_spreads():
    ids = torch.tensor([[5, 7, 2**24 - 1, 2**24 - 1]])
    assert bigram_rows(ids, torch.arange(4) == 0, 9728).tolist() == [[5669, 6638, 7300, 4735]]
    pairs = torch.cartesian_prod(torch.arange(64), torch.arange(64))
    rows = bigram_rows(pairs, torch.tensor([True, False]), 4096)[:, 1]
    assert len(rows.unique()) > 0.6 * 4096  # A random function fills 63%.


@pytest.mark.parametrize("without", [{}, {"bigram_rows": 0}, {"match_length": 0}])
def test_lookups_are_causal_keep_to_their_document_and_train(without):
    model = build(**without)
    logits = model(IDS)
    for length in range(1, IDS.size(1)):
        torch.testing.assert_close(model(IDS[:, :length]), logits[:, :length])
    packed = model(IDS, documents=LABELS)
    for ids, labels, row in zip(IDS, LABELS, packed, strict=True):
        alone = [model(ids[labels == label][None])[0] for label in labels.unique()]
        torch.testing.assert_close(torch.cat(alone), row)
    F.cross_entropy(logits[:, :-1].mT, IDS[:, 1:]).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_lookups_cost_no_flops_and_belong_to_one_part():
    model = build()
    assert model.flops_per_token(16) == golden.model().flops_per_token(16)
    in_parts = [weight for part in model.parts().values() for weight in part.parameters()]
    assert list(map(id, in_parts)) == list(map(id, model.parameters()))
