"""`fastokens` gives the ids of `tokenizers` wherever it is used."""

import os
import random
import sys
import unicodedata
from functools import cache
from itertools import product

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.read.messages import conversation_of
from lilm_lightning.data.tokens import backend, fast_bpe
from lilm_lightning.data.tokens.backend import Encoder, without_control_tokens
from lilm_lightning.data.tokens.chat_encoder import ChatEncoder
from lilm_lightning.data.tokens.fast_bpe import DISPUTED, LLAMA_3, QWEN, FastBPE
from tests.chats import TEMPLATES, turns, with_template
from tests.data.corpora import documents, write
from tests.release.families import tokenizer_of
from tests.styles import STYLES

pytest.importorskip("fastokens")

ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
PIECES = [
    *"aabsStTdD'\u2019 \t\n\r\v\f\x1c\x1f\x85\xa0\u2028\u3000\u200b\ufeff012\u0663½\u2167²",
    *"!.,-_=<>|é\u0301\u0327\u0d3b\u1dfaİ\u0131\u212aß日本🙂\0\x04\x7f\U00040000\u1100\u1161\u11a8",
    *["'ll", "'RE", "'ve", "'M", " the", "  ", "\r\n", "<|end|>", "<s>", "<t>", "👩\u200d🔬"],
]


def byte_level(use_regex=True, add_prefix_space=False):
    return pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)


def split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, byte_level(False)])


KINDS = {
    "gpt2": byte_level(),
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level()]),
    "llama": split_by(LLAMA_3),
    "qwen": split_by(QWEN),
    "unsplit": byte_level(False),
}


def bpe(kind, merges, vocabulary=ALPHABET, **options):
    tokens = dict.fromkeys([*vocabulary, *map("".join, merges)])
    model = models.BPE({token: n for n, token in enumerate(tokens)}, merges, **options)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = KINDS[kind]
    tokenizer.normalizer = normalizers.NFC() if kind == "qwen" else None
    return without_control_tokens(tokenizer)


@cache
def revealing(kind):
    """A BPE that merges any two bytes, so that its ids show where the text was split."""
    pairs = product(ALPHABET, repeat=2)
    tokenizer = bpe(kind, sorted(pairs, key=lambda pair: [c not in "a1!ĉ'" for c in pair]))
    tokenizer.add_special_tokens(["<|end|>", AddedToken("<s>", normalized=True)])
    return tokenizer, FastBPE.like(tokenizer)


def random_texts(count, pieces=PIECES, length=12, repeats=(1, 1, 1, 1, 2, 3, 17, 33, 70)):
    rng = random.Random(0)
    return [
        "".join(rng.choice(pieces) * rng.choice(repeats) for _ in range(rng.randrange(length)))
        for _ in range(count)
    ]


def expected_ids(tokenizer, texts):
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def assert_same(tokenizer, twin, texts):
    found = zip(texts, twin.encode(texts), expected_ids(tokenizer, texts), strict=True)
    assert not [text[:200] for text, ids, expected in found if ids.tolist() != expected]


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(backend, "FAST_AFTER_CHARS", -1)


@pytest.mark.parametrize("kind", KINDS)
def test_hard_text_and_long_runs(kind):
    assert_same(*revealing(kind), random_texts(2000))
    runs = [" ", "\n", " \n", "1", "a", "=", "日", "\u0301"]
    assert_same(*revealing(kind), [run * 9001 + end for run in runs for end in ("", "x", "1")])
    # The library divides one long text among threads.
    assert_same(*revealing(kind), ["".join(random_texts(2000))])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "smollm", "llama", "qwen"])
def test_every_character_beside_each_class_of_character(kind):
    """The two libraries each have their own tables of Unicode."""
    codes = [*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE1000)]
    codes = [code for code in codes if not DISPUTED.match(chr(code))]
    texts = [f"a{c}1{c}!{c}\t{c}'{c}x\t\t{c}\u0301\u0334{c}\u0334" for c in map(chr, codes)]
    texts += [DISPUTED.sub("", unicodedata.normalize("NFD", chr(code))) for code in codes]
    assert_same(*revealing(kind), ["|".join(texts[n : n + 50]) for n in range(0, len(texts), 50)])


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_merges_in_any_order_and_tokens_that_none_reaches(kind, ignore_merges):
    rng = random.Random(0)
    for _ in range(4):
        tokens, merges = list("abcĠ"), []
        while len(merges) < 30:
            if len("".join(pair := (rng.choice(tokens), rng.choice(tokens)))) < 8:
                merges.append(pair)
                tokens.append("".join(pair))
        rng.shuffle(merges)
        tokenizer = bpe(kind, merges, [*ALPHABET, "abab", "Ġcab"], ignore_merges=ignore_merges)
        texts = [*random_texts(300, "aabbc ", 30, (1, 1, 1, 2, 20)), "abab", " cab"]
        assert_same(tokenizer, FastBPE.like(tokenizer), texts)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_that_overlap_each_other_and_special_ones(kind, flag):
    tokenizer = bpe(kind, [("Ġ", "a"), ("Ġ", "Ġ"), ("a", "<")])
    tokenizer.add_special_tokens(["<|e|>", "e|>x", AddedToken("<s>", normalized=True)])
    added = "<t>", "|>a", "   ", "s>"
    tokenizer.add_tokens([AddedToken(token, normalized=False, **{flag: True}) for token in added])
    pieces = ["<|e|>", "<s>", "<t>", "|>", *"ax<_1é \n\x1c\xa0\u0338"]
    assert_same(tokenizer, FastBPE.like(tokenizer), random_texts(2000, pieces, 8, (1, 1, 2)))


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_library_gets_wrong_or_refuses_goes_to_tokenizers(kind, at_once):
    lacking = [token for token in ALPHABET if token not in "Ąñ"]  # As SmolLM2's lacks these bytes.
    tokenizer = bpe(kind, [("¿", "x"), ("a", "a"), ("Ġ", "a"), ("Ġ", "á"), ("Ġ", "ð")], lacking)
    texts = ["'\u017fx", "a \u180e!", "  \u180ea", " \U00011de0", " \U00016ff4"]
    texts += ["a\x04a", " \U00040000a", *random_texts(300)]
    encoder = Encoder(tokenizer)
    assert [ids.tolist() for ids in encoder.encode(texts)] == expected_ids(tokenizer, texts)
    assert encoder._fast


@pytest.mark.parametrize(
    "change",
    [
        lambda t: setattr(t, "normalizer", normalizers.NFKC()),
        lambda t: setattr(t, "normalizer", normalizers.Lowercase()),
        lambda t: setattr(t, "pre_tokenizer", byte_level(add_prefix_space=True)),
        lambda t: setattr(t, "pre_tokenizer", split_by(r"\w+")),
        lambda t: setattr(t, "pre_tokenizer", None),
        lambda t: setattr(t.model, "unk_token", "a"),
        lambda t: setattr(t.model, "end_of_word_suffix", "</w>"),
        lambda t: t.add_tokens([AddedToken("s>", normalized=True)]),
        lambda t: t.enable_truncation(10_000),
    ],
)
def test_any_other_kind_has_no_twin(change):
    tokenizer = bpe("gpt2", [])
    assert FastBPE.like(tokenizer)
    change(tokenizer)
    assert FastBPE.like(tokenizer) is None


@pytest.mark.parametrize("family", ["byte-fallback", "wordpiece", "unigram", "characters"])
def test_other_families_have_no_twin(family):
    assert FastBPE.like(tokenizer_of(family)._encoder.backend) is None


def test_a_twin_that_disagrees_on_the_probe_is_not_used(monkeypatch):
    monkeypatch.setattr(fast_bpe, "_SMOLLM", LLAMA_3)
    assert FastBPE.like(bpe("smollm", [("1", "2")])) is None


@pytest.mark.parametrize("cause", ["missing", "another version", "forked"])
def test_without_the_library_text_is_encoded_all_the_same(cause, at_once, monkeypatch):
    tokenizer = bpe("gpt2", [("a", "a")])
    assert FastBPE.like(tokenizer)
    if cause == "missing":
        monkeypatch.setitem(sys.modules, "fastokens", None)
    elif cause == "forked":
        monkeypatch.setattr(FastBPE, "_process", os.getppid())
    else:
        monkeypatch.setattr(fast_bpe, "TESTED_VERSION", "0.0.1")
    encoder = Encoder(tokenizer)
    assert [ids.tolist() for ids in encoder.encode(["aaa"])] == expected_ids(tokenizer, ["aaa"])
    assert encoder._fast is None


def test_a_corpus_has_the_same_tokens_under_a_bpe_of_ours(monkeypatch, tmp_path):
    source = write("a.jsonl", [*documents(100), *random_texts(200), "<|endoftext|>" * 9000])
    fingerprints = []
    for after in sys.maxsize, 0:
        monkeypatch.setattr(backend, "FAST_AFTER_CHARS", after)
        monkeypatch.setenv("LILM_CACHE", str(tmp_path / str(after)))
        data = LilmDataModule(source, test=source, tokenizer="bpe:500", seq_len=8)
        data.prepare("test")
        fingerprints.append(data.fingerprints())
    assert data.tokenizer._encoder._fast
    assert fingerprints[0] == fingerprints[1]


@pytest.mark.parametrize("template", [None, *TEMPLATES, *STYLES.values()], ids=lambda t: str(t)[:9])
@pytest.mark.parametrize("family", ["bytes", "byte-level"])
def test_conversations_have_the_same_ids_and_masks(family, template, monkeypatch):
    tokenizer = with_template(template, tokenizer_of(family))
    pieces = [*PIECES, *tokenizer.chat.control_tokens, "<|im_", "hero"]
    texts = [f"{text}a" for text in random_texts(40, pieces) if "think>" not in text]
    conversations = [conversation_of(turns(*texts[n : n + 4])) for n in range(len(texts) - 3)]
    results = []
    for after in sys.maxsize, 0:
        monkeypatch.setattr(backend, "FAST_AFTER_CHARS", after)
        encoder = ChatEncoder(tokenizer.to_json(), tokenizer.chat)
        sequences = (sequence for one in conversations for sequence in encoder.encode(one))
        results.append([(ids.tolist(), mask.tolist()) for ids, mask in sequences])
    assert encoder._encoder._fast
    assert results[0] == results[1]
