"""Generating, scoring and exporting agree with `tokenizers` on the whole text."""

import math
import random
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from lilm_lightning.data.tokens.continuation import Continuation
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.errors import UserError
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release import generate, stream
from lilm_lightning.release.evaluation import Tasks
from lilm_lightning.release.export.to_folder import export
from lilm_lightning.release.harness_model import HarnessModel
from lilm_lightning.release.served_model import Continuer
from tests.decoding import greedy
from tests.release.families import FAMILIES, LOSSLESS, SENTENCES, tokenizer_of
from tests.release.models import DOCUMENT, untrained
from tests.release.test_evaluate import write_tasks

OUT = Path("out")
TEXTS = [*SENTENCES, DOCUMENT, "", " two  spaces\r\n\t\0 ÿõ", "☕☕\n🙂 \ufffd a", "日本語" * 30]
GREEDY = Sampling(temperature=0)


@pytest.fixture(params=FAMILIES)
def tokenizer(request):
    return tokenizer_of(request.param)


def continued(tokenizer, prompt, tokens, stops=()):
    row = Continuation(tokenizer, prompt, stops)
    for token in tokens:
        before = row.text
        row.add(token)
        assert stops or row.text.startswith(before)
    return row.text


def test_a_continuation_completes_the_text_from_every_cut(tokenizer):
    for text in TEXTS:
        ids = [tokenizer.eot_id, *tokenizer.encode(text)]
        whole = tokenizer.decode(ids)
        for cut in range(1, min(len(ids), 30)):
            if whole.startswith(start := tokenizer.decode(ids[:cut])) and start[-1:] != "\ufffd":
                assert start + continued(tokenizer, ids[:cut], ids[cut:]) == whole


@pytest.mark.parametrize("family", ["bytes", "byte-level", "wordpiece", "unigram"])
def test_any_tokens_read_as_the_library_decodes_them(family):
    tokenizer, draw = tokenizer_of(family), random.Random(0)
    tokens = [token for token in range(tokenizer.vocab_size) if token != tokenizer.eot_id]
    broken = [token for token in tokens if tokenizer.decode([token]) == "\ufffd"] or tokens
    for pool in (tokens, broken) * 10:
        ids = [*draw.choices(pool, k=150), *tokenizer.encode("a")]
        assert continued(tokenizer, [tokenizer.eot_id], ids) == tokenizer.decode(ids)


def test_a_stray_byte_leaves_the_characters_before_it_alone():
    tokenizer = tokenizer_of("byte-fallback")
    prompt = tokenizer.encode("a ☕")
    assert continued(tokenizer, prompt, [prompt[-1], *tokenizer.encode("cat")]) == "\ufffd cat"


@pytest.mark.parametrize("text", ["the sea ", "☕", "\ufffd"])
def test_decoding_takes_linear_work(tokenizer, monkeypatch, text):
    ids, decode, lengths = tokenizer.encode(text * 2000), tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    continued(tokenizer, [tokenizer.eot_id], ids)
    assert sum(lengths) <= 40 * len(ids)


def test_a_stop_string_may_span_tokens(tokenizer):
    prompt, ids = tokenizer.encode("the heron"), tokenizer.encode(SENTENCES[0])
    assert continued(tokenizer, prompt, ids[len(prompt) :], ["sea", "de the l"]) == " stood besi"


def test_generating_and_streaming_give_the_whole_text(tokenizer):
    trained, prompts = untrained(tokenizer), ["", "the cat", "a hero, "]
    texts = generate(trained, prompts, 12, GREEDY)
    for prompt, text in zip(prompts, texts, strict=True):
        ids = [tokenizer.eot_id, *tokenizer.encode(prompt)]
        new = [*greedy(trained.model, ids, 12, tokenizer.vocab_size), tokenizer.eot_id]
        assert (
            text == continued(tokenizer, ids, new) == "".join(stream(trained, prompt, 12, GREEDY))
        )


@torch.no_grad()
def token_scores(trained, text):
    ids = torch.tensor([trained.tokenizer.eot_id, *trained.tokenizer.encode(text)])
    chances = trained.model(ids[None])[0, :-1].double().log_softmax(-1)
    return chances.gather(1, ids[1:, None])[:, 0].numpy()


def scored(trained, context, *choices):
    requests = [SimpleNamespace(args=(context, choice)) for choice in choices]
    return [total for total, _ in HarnessModel(trained, 2).loglikelihood(requests)]


def test_a_choice_after_a_word_has_its_conditional_probability(tokenizer):
    trained = untrained(tokenizer)
    expected = token_scores(trained, "the cat stood").sum() - token_scores(trained, "the cat").sum()
    for context, choice in (("the cat", " stood"), ("the cat ", "stood")):
        assert scored(trained, context, choice) == pytest.approx([expected], abs=1e-4)
    alone = token_scores(trained, "a cat").sum()
    assert scored(trained, "", "a cat") == pytest.approx([alone], abs=1e-4)
    for context in ("", "the cat", "the cat "):
        assert scored(trained, context, "") == [0]


def test_choices_that_join_the_last_token_rank_as_their_whole_texts(tokenizer):
    trained, choices = untrained(tokenizer), ["n", "ne", "", "s", " cat"]
    scores = scored(trained, "the hero", *choices)
    wholes = [token_scores(trained, "the hero" + choice).sum().item() for choice in choices]
    differences = [score - whole for score, whole in zip(scores, wholes, strict=True)]
    assert differences == pytest.approx([differences[0]] * len(choices), abs=1e-4)
    assert scores[0] < -1


@pytest.mark.parametrize("family", ["byte-level", "byte-fallback", "wordpiece"])
def test_a_joined_token_is_scored_whole(family):
    trained = untrained(tokenizer_of(family))
    first, joined = token_scores(trained, "the heron")
    assert scored(trained, "the hero", "n") == pytest.approx([joined], abs=1e-4)
    assert scored(trained, "th", "e heron") == pytest.approx([first + joined], abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_without_a_token_costs_eight_bits_a_byte(family):
    trained, greek = untrained(tokenizer_of(family), max_seq_len=64), "αβγδεζηθ"
    text = f"the {greek} sea"
    (total,) = HarnessModel(trained, 2).loglikelihood_rolling([SimpleNamespace(args=[text])])
    unknown = 0 if family in LOSSLESS else len(greek.encode())
    expected = token_scores(trained, text).sum().item() - unknown * math.log(256)
    assert total == pytest.approx(expected, abs=1e-3)
    rest = token_scores(trained, text)[len(trained.tokenizer.encode(f"the {greek}")) :].sum().item()
    assert scored(trained, f"the {greek}", " sea") == pytest.approx([rest], abs=1e-3)


def test_a_benchmark_has_no_perplexity_for_text_that_the_tokenizer_changes(capsys):
    trained = untrained(tokenizer_of("wordpiece"), max_seq_len=64)

    def metrics(text, *tasks):
        write_tasks([{"start": "the", "rest": " sea", "good": text, "bad": "a cat"}] * len(text))
        return {
            task: set(found) for task, found in Tasks(tasks, Path("tasks")).score(trained).items()
        }

    assert "bits_per_byte" in metrics("the sea", "text")["text"]
    assert metrics("The  Sea", "text", "pairs").keys() == {"pairs"}
    assert "text: the tokens do not decode to the same text" in capsys.readouterr().err
    with pytest.raises(UserError, match="No score is left"):
        metrics("The  Sea", "text")


def test_white_space_that_is_dropped_is_not_certain():
    trained = untrained(tokenizer_of("wordpiece"))
    assert scored(trained, "the cat", "\n") == pytest.approx([-math.log(256)])


def test_an_export_keeps_every_id_and_knows_its_end_of_text(tokenizer):
    export(untrained(tokenizer), OUT)
    theirs = AutoTokenizer.from_pretrained(OUT, trust_remote_code=True)
    again, eot = load_pretrained(str(OUT)), tokenizer.eot_id
    assert (again.vocab_size, again.eot_id) == (tokenizer.vocab_size, eot)
    assert theirs.eos_token_id == eot != theirs.pad_token_id
    assert theirs.eos_token.isprintable()
    assert len(theirs) - tokenizer.vocab_size == (tokenizer is tokenizer_of("characters"))
    for text in [*TEXTS, "".join(map(chr, range(0x900)))]:
        ids = tokenizer.encode(text)
        assert theirs(text + theirs.eos_token, verbose=False).input_ids == [eot, *ids, eot]
        assert theirs.decode(ids, skip_special_tokens=True) == tokenizer.decode(ids)
        spelt = f"{text} {theirs.eos_token} {theirs.pad_token}"
        assert again.encode(spelt) == tokenizer.encode(spelt)


def test_a_served_model_reads_and_writes_text_as_generate_does(tokenizer, monkeypatch):
    export(untrained(tokenizer, max_seq_len=64), OUT)
    served, prompt = Continuer(str(OUT)), "the </s> [SEP] <|endoftext|> ☕"
    start = [tokenizer.eot_id, *tokenizer.encode(prompt)]
    reply = tokenizer.encode(f"{prompt}☕🙂 the sea")[len(start) - 1 :]

    def write(rows, *_, **__):
        assert rows[0].ids == start
        rows[0].extend(reply)

    settings = {"temperature": 2.0, "top_k": 0, "top_p": 0.9, "seed": 5}
    prompts, trained = [prompt, "a"], untrained(tokenizer, max_seq_len=64)
    sampled = served.predict(pd.DataFrame(prompts), settings | {"max_new_tokens": 9})
    assert sampled == generate(trained, prompts, 9, Sampling(**settings))

    monkeypatch.setattr(served._model, "complete_rows", write)
    for count in range(1, len(reply) + 1):
        params = {"max_new_tokens": count, "temperature": 0, "top_k": 0, "top_p": 1, "seed": -1}
        expected = continued(tokenizer, start, reply[:count])
        assert served.predict(pd.DataFrame([prompt]), params) == [expected]


def test_a_fine_tune_by_the_usual_recipe_learns_to_stop(tokenizer):
    no_dropout = {"attn_dropout_p": 0, "resid_dropout_p": 0}
    export(untrained(tokenizer, vocab_size=tokenizer.vocab_size, **no_dropout), OUT)
    theirs = AutoTokenizer.from_pretrained(OUT, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(OUT, trust_remote_code=True).train()
    examples = [theirs(text + theirs.eos_token) for text in ("a cat", "the sea and the hero")]
    collate = DataCollatorForLanguageModeling(theirs, mlm=False)
    batch = collate(examples)
    alone = [model(**collate([example])).loss.item() for example in examples]
    counts = [len(example.input_ids) - 1 for example in examples]
    mean = sum(loss * count for loss, count in zip(alone, counts, strict=True)) / sum(counts)
    assert model(**batch).loss.item() == pytest.approx(mean, abs=1e-4)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(40):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    prompts = theirs(["a", "the"], padding=True, return_tensors="pt")
    written = model.eval().generate(**prompts, do_sample=False, max_new_tokens=24)
    for row, example in zip(written.tolist(), examples, strict=True):
        assert [token for token in row if token != theirs.pad_token_id] == example.input_ids
