import io
import json
import random
import shutil
import string

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from lilm_lightning.data import LilmDataModule, Source, Tokenizer
from lilm_lightning.data.tokens import chunks, preparation
from lilm_lightning.data.tokens.preparation import prepare_corpus
from lilm_lightning.errors import UserError
from tests.data.corpora import documents, scored, tokens_of, training_tokens, write
from tests.release.families import tokenizer_of

TEXTS = documents(60)
KINDS = ["byte-level", "wordpiece", "unigram", "prepending"]


def saved_tokenizer(kind, folder="tokenizer"):
    """Small relatives of GPT-2's, BERT's, T5's and Llama 2's tokenizers."""
    options = {"vocab_size": 300, "special_tokens": ["<unk>", "</s>"], "show_progress": False}
    if kind == "byte-level":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options
        )
    elif kind == "wordpiece":
        tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        is_unigram = kind == "unigram"
        model = models.Unigram() if is_unigram else models.BPE(unk_token="<unk>")
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(**options)
        if is_unigram:
            trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    tokenizer.train_from_iterator([*TEXTS, "< / s >"], trainer)
    if kind == "prepending":
        tokenizer.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    # Settings for other uses, which would cut or pad a corpus.
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    return write(f"{folder}/tokenizer.json", tokenizer.to_str())


def load(name):
    return LilmDataModule(tokenizer=name).tokenizer


@pytest.mark.parametrize("gap", [" ", "\n", "\n\n  ", ",", ""])
@pytest.mark.parametrize("kind", KINDS)
def test_documents_cut_into_chunks_keep_the_librarys_tokens(kind, gap, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARS", 150)
    monkeypatch.setattr(preparation, "_MOST_LOST_SHARE", 1)  # WordPiece knows no endless word
    path = saved_tokenizer(kind)
    texts = [text.replace(" ", gap) for text in documents(5, words=500, seed=1)]
    library = tokenizers.Tokenizer.from_file(path)
    library.no_truncation()
    library.no_padding()
    whole = [i for text in texts for i in (1, *library.encode(text, add_special_tokens=False).ids)]
    data = LilmDataModule(test=write("a.jsonl", texts), tokenizer=path)
    assert scored(data, "test") == whole
    assert data.prepare()[0].text_bytes == len("".join(texts).encode())


def narrow_tokenizer(kind):
    """It knows no Greek. Without an unknown token, a BPE drops what it does not know."""
    if kind in KINDS:
        return saved_tokenizer(kind)
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if kind == "some bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(),
            decoders.ByteLevel(),
        )
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    return write("narrow.json", tokenizer.to_str())


@pytest.mark.parametrize("kind", [*KINDS[1:], "no unknown token", "some bytes"])
def test_text_that_the_tokenizer_loses_is_counted(kind, capfd):
    tokenizer = load(narrow_tokenizer(kind))

    def prepared(greek_words):
        text = "the model of stone " * 1000 + "ωχψ " * greek_words
        return prepare_corpus("a", Source(write("a.jsonl", [text])), "train", tokenizer)

    assert prepared(0).lost_share == 0 and "unknown token" not in capfd.readouterr().err
    for words in 1, 100:
        corpus = prepared(words)
        assert corpus.lost_share == pytest.approx(6 * words / corpus.size)
        assert not corpus.is_faithful
        assert "unknown token" in capfd.readouterr().err
    with pytest.raises(UserError, match=r"a\.jsonl: the tokenizer drops 23\.1% .*data\.tokenizer"):
        prepared(1000)


@pytest.mark.parametrize(
    ("normalizer", "kept", "altered"),
    [
        (None, "The  cat\n\ufb01", None),
        (normalizers.NFC(), "The  cafe\u0301\n\ufb01", None),
        (normalizers.NFKC(), "The  cat\n", "The \ufb01n"),
        (normalizers.Lowercase(), "the  cat\n", "The cat"),
        (normalizers.Replace(tokenizers.Regex(r"\s+"), " "), "The cat", "The\n\ncat"),
        (normalizers.Strip(), "The  cat", "The cat\n"),
    ],
    ids=["none", "nfc", "nfkc", "lowercase", "white space", "strip"],
)
def test_bytes_are_counted_only_where_tokens_give_the_text_back(normalizer, kept, altered, capfd):
    backend = tokenizers.Tokenizer.from_file(saved_tokenizer("byte-level"))
    backend.normalizer = normalizer
    path = write("changing.json", backend.to_str())

    def counted(text):
        data = LilmDataModule(test=write("a.jsonl", ["a", text]), tokenizer=path)
        (selection,) = data.prepared.split("test").values()
        return selection.bytes_between(0, len(selection))

    assert counted(kept) == 1 + len(kept.encode()) and not capfd.readouterr().err
    for _ in range(2 if altered else 0):  # the second time from the cache
        assert counted(altered) is None
        assert "do not decode to the same text" in capfd.readouterr().err


def test_a_tokenizer_that_fails_on_unknown_text():
    tokenizer = tokenizers.Tokenizer(models.Unigram([("a", -1.0), ("b", -1.0)]))
    path = write("no-unknown.json", tokenizer.to_str())
    assert tokens_of(write("a.jsonl", ["ab"]), tokenizer=path) == [2, 0, 1]
    with pytest.raises(UserError, match="has no unknown token"):
        tokens_of(write("b.jsonl", ["abc"]), tokenizer=path)


def test_which_tokenizers_cover_all_text():
    assert [kind for kind in KINDS if load(saved_tokenizer(kind)).covers_all_text] == KINDS[:1]
    vocabulary = {"<unk>": 0, **{f"<0x{byte:02X}>": 1 + byte for byte in range(256)}}
    fallback = tokenizers.Tokenizer(
        models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True)
    )
    fallback.decoder = decoders.ByteFallback()
    assert load(write("fallback.json", fallback.to_str())).covers_all_text


@pytest.mark.parametrize("kind", KINDS)
def test_the_text_of_a_special_token_stays_text(kind):
    name = saved_tokenizer(kind)
    text = "the </s> model</s>data" + " of stone" * 30 + "\n"
    path = write("a.txt", text)
    assert tokens_of(path, tokenizer=name).count(1) == 1
    assert tokens_of({"path": path, "separator": "</s>"}, tokenizer=name).count(1) == 3
    if kind == "byte-level":
        assert load(name).decode(tokens_of(path, tokenizer=name)) == text


@pytest.mark.parametrize("kind", [*KINDS, "byte-fallback", "byte-level-with-space"])
def test_text_bytes_add_up_to_the_true_length_or_are_unknown(kind, small_shards):
    texts = ["\u200b", *TEXTS, "ＦＵＬＬ   width ﬁ Ünknown ☃   ", "".join(documents(300))]  # noqa: RUF001
    path = saved_tokenizer(kind) if kind in KINDS else write("t.json", tokenizer_of(kind).to_json())
    data = LilmDataModule(test=write("a.jsonl", texts), tokenizer=path, seq_len=50)
    batches = [batch for rank in range(3) for batch in data.eval_loader("test", rank, 3)]
    if kind in KINDS[1:]:  # They lose some of this text.
        assert {batch["text_bytes"] for batch in batches} == {-1}
        return
    assert sum(batch["text_bytes"] for batch in batches) == len("".join(texts).encode())
    if kind == "byte-level":
        library = tokenizers.Tokenizer.from_file("tokenizer/tokenizer.json")
        for batch in batches:
            ids = [i for i in batch["targets"].flatten().tolist() if i > 1]
            assert batch["text_bytes"] == sum(len(library.id_to_token(i)) for i in ids)


def test_ids_from_a_normalising_tokenizer_have_no_known_length():
    path = write("a.jsonl", '{"input_ids": [5, 6]}')
    data = LilmDataModule(test=path, tokenizer=saved_tokenizer("wordpiece"))
    assert [batch["text_bytes"] for batch in data.eval_loader("test")] == [-1]


@pytest.mark.parametrize("kind", ["bytes", *KINDS])
def test_state_survives_a_checkpoint_and_replaces_the_setting(kind):
    tokenizer = load(kind if kind == "bytes" else saved_tokenizer(kind))
    checkpoint = io.BytesIO()
    torch.save(tokenizer.state(), checkpoint)
    checkpoint.seek(0)
    restored = Tokenizer.from_state(torch.load(checkpoint, weights_only=True))
    assert restored.fingerprint == tokenizer.fingerprint
    data = LilmDataModule(test=write("a.txt", TEXTS[0]), tokenizer="gone.json")
    data.use_tokenizer(restored)
    assert scored(data, "test") == [tokenizer.eot_id, *tokenizer.encode(TEXTS[0])]


def test_the_fingerprint_follows_content_and_the_config_names_end_of_text():
    path = saved_tokenizer("byte-level")
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        resaved = write("resaved.json", "\ufeff" + json.dumps(json.load(file), indent=4))
    before = load("tokenizer")
    assert load(resaved).fingerprint == before.fingerprint
    write("tokenizer/tokenizer_config.json", '{"eos_token": {"content": "<unk>"}}')
    assert (before.eot_id, load(path).eot_id) == (1, 0)
    assert load(path).fingerprint != before.fingerprint


def test_a_vocabulary_above_65535_without_an_end_of_text_token():
    vocabulary = {f"w{number}": number for number in range(70_000)}
    tokenizer = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("wide.json")
    path = write("a.txt", "w65535 w65536 w69999")
    assert tokens_of(path, tokenizer="wide.json") == [70_000, 65_535, 65_536, 69_999]
    with pytest.raises(UserError, match="outgrows uint16"):
        tokens_of(write("a.bin", b"\1\1"), tokenizer="wide.json")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.json", "no such file"),
        ("./gone", "no such file"),
        ("a.txt", "not a tokenizer.json"),
        ("bpe", "needs a size"),
        ("bpe:100", "at least 257"),
        ("bpe:5000", r"enough for only \d+ BPE tokens"),
    ],
)
def test_bad_tokenizers(name, message):
    with pytest.raises(UserError, match=message):
        LilmDataModule(train=write("a.txt", TEXTS[0]), tokenizer=name).prepare()


def test_a_trained_bpe_is_reproducible_lossless_and_cached(capfd):
    options = {"train": write("a.jsonl", TEXTS), "tokenizer": "bpe:320"}
    first = LilmDataModule(**options).tokenizer
    assert first.vocab_size == 320
    text = "unseen ☃ <|endoftext|>\r\n\0"
    assert first.decode(first.encode(text)) == text
    assert len(first.encode(TEXTS[0])) < len(TEXTS[0])
    capfd.readouterr()
    assert LilmDataModule(**options).tokenizer.fingerprint == first.fingerprint
    assert capfd.readouterr() == ("", "")
    shutil.rmtree("cache")
    assert LilmDataModule(**options).tokenizer.fingerprint == first.fingerprint


@pytest.mark.parametrize("max_tokens", [None, 3000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_bpe_never_sees_held_out_text(name, max_tokens):
    # Each line repeats a word of its own, which any vocabulary that saw it would learn whole.
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(60)]
    source = {"path": write(name, [f" {w}" * 10 + "\n" for w in words]), "max_tokens": max_tokens}
    options = {"train": source, "val_fraction": 0.2, "seq_len": 8}
    with pytest.raises(UserError, match="enough for only") as refusal:
        LilmDataModule(**options, tokenizer="bpe:9999").prepare()
    largest = next(word for word in str(refusal.value).split() if word.startswith("bpe:"))
    data = LilmDataModule(**options, tokenizer=largest)
    train = set(data.tokenizer.decode(training_tokens(data)).split())
    held = set(data.tokenizer.decode(scored(data, "val")).split()) & set(words) - train
    learned = {word for word in words if len(data.tokenizer.encode(f" {word}")) == 1}
    assert len(held) >= 5 and len(learned) >= 20
    assert not held & learned


def test_a_bpe_reports_faults_in_its_text():
    broken = write("a.jsonl", '{"text": "a"}\n{')
    with pytest.raises(UserError, match="line 2: broken JSON"):
        LilmDataModule(train=broken, tokenizer="bpe:300", val_fraction=0).prepare()
    with pytest.raises(UserError, match="tokenized already"):
        LilmDataModule(train=write("a.bin", b"\1\1"), tokenizer="bpe:300").prepare()
