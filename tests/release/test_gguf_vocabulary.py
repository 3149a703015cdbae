import json
import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from lilm_lightning.checkpoints.stock import gguf_vocabulary
from lilm_lightning.checkpoints.stock.architecture import Inexact
from lilm_lightning.checkpoints.stock.gguf_vocabulary import vocabulary
from lilm_lightning.data.tokens.tokenizer import HuggingFaceTokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.release.export.self_check import TEXT
from lilm_lightning.release.export.stock import llama_cpp
from lilm_lightning.release.export.to_gguf import export_gguf
from tests.release import runtimes
from tests.release.families import tokenizer_of

# As their tokenizer.json files have them.
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA_3.replace("{1,3}", "")
PIECES = [*TEXT, *TEXT.split(), *"  \n\t", "the ", "sea", "'S", "'re", "2024", "▁", "<b>", "</s>"]


def jumble(seed, count):
    return "".join(random.Random(seed).choices(PIECES, k=count))


def byte_level(*steps, use_regex=True, normalizer=None, **options):
    """Trained on unsplit text, so that a wrong split changes which merges apply."""
    backend = tokenizers.Tokenizer(models.BPE(**options))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([jumble(seed, 30) for seed in range(200)], trainer)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    backend.normalizer, backend.decoder = normalizer, decoders.ByteLevel()
    backend.add_tokens(["<b>"])
    return HuggingFaceTokenizer(backend.to_str(), "</s>")


def by_pattern(pattern, **options):
    return byte_level(pre_tokenizers.Split(Regex(pattern), "isolated"), use_regex=False, **options)


def edited(family, edit):
    spec = json.loads(tokenizer_of(family).to_json())
    edit(spec)
    return HuggingFaceTokenizer(json.dumps(spec), "</s>")


EXACT = {
    "bytes": lambda: tokenizer_of("bytes"),
    "gpt-2": byte_level,
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)),
    "llama-3": lambda: by_pattern(LLAMA_3, ignore_merges=True),
    "llama-3 with every merge": lambda: by_pattern(LLAMA_3),
    "qwen": lambda: by_pattern(QWEN),
    "llama-2": lambda: tokenizer_of("byte-fallback"),
    "gemma": lambda: edited("byte-fallback", lambda s: s["normalizer"]["normalizers"].pop(0)),
}
INEXACT = {
    "WordPiece": lambda: tokenizer_of("wordpiece"),
    "Unigram": lambda: tokenizer_of("unigram"),
    "neither works on bytes": lambda: tokenizer_of("characters"),
    "space before the text": lambda: tokenizer_of("byte-level-with-space"),
    "normalizer NFC": lambda: by_pattern(LLAMA_3, normalizer=normalizers.NFC()),
    "normalizer NFKC": lambda: by_pattern(QWEN, normalizer=normalizers.NFKC()),
    "its words are not": lambda: by_pattern(r"\w+|\W"),
    "words are not those": lambda: byte_level(use_regex=False),
    "Punctuation pre-tokenizer": lambda: byte_level(pre_tokenizers.Punctuation()),
    "text around it": lambda: edited(
        "byte-level", lambda s: s["added_tokens"][0].update(lstrip=True)
    ),
    "no merge leads to": lambda: edited("byte-fallback", lambda s: s["model"]["merges"].pop(0)),
}


@pytest.mark.parametrize("kind", EXACT)
def test_llama_cpp_splits_any_text_the_same(kind):
    runtimes.require("llama-results")
    tokenizer, file = EXACT[kind](), Path("model.gguf")
    (*_, report) = export_gguf(runtimes.random_model(tokenizer), file, check=True)
    assert "logits within" in report
    for text in (jumble(1000, 3000), " " + jumble(1001, 50) + " "):
        assert llama_cpp.token_ids(file, text) == [tokenizer.eot_id, *tokenizer.encode(text)]


@pytest.mark.parametrize("why", INEXACT)
def test_any_other_is_refused(why):
    with pytest.raises(Inexact, match=rf"data\.tokenizer.*{why}"):
        vocabulary(INEXACT[why]())


def test_the_check_finds_a_difference_that_the_rules_missed(monkeypatch):
    runtimes.require("llama-results")
    monkeypatch.setitem(gguf_vocabulary._SPLITTERS, (("words", "bytes"), False), "qwen2")
    with pytest.raises(UserError, match="splits a mixed-script text differently"):
        export_gguf(runtimes.random_model(byte_level()), Path("model.gguf"), check=True)
    assert not Path("model.gguf").exists()
