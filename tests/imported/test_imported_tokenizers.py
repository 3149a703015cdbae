"""An imported model starts, stops and chats as it was trained to."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lilm_lightning import LilmDataModule
from lilm_lightning.checkpoints.hub.model import ImportedModel
from lilm_lightning.data.tokens.chat_encoder import encoder_of
from lilm_lightning.data.tokens.published import load_pretrained, template_beside
from lilm_lightning.errors import UserError
from lilm_lightning.release import Sampling, TrainedModel, generate
from lilm_lightning.release.export.tokenizer_files import tokenizer_files
from tests.published_models import (
    BOS,
    END_OF_TEXT,
    END_OF_TURN,
    EOS,
    TEMPLATE,
    TOKENS,
    edit_json,
    save_model,
)
from tests.texts import write_documents

QUESTION = [{"role": "user", "content": "Why?"}]


@pytest.mark.parametrize("place", ["chat_template.jinja", "tokenizer_config.json"])
@pytest.mark.parametrize("adds_start", [False, True])
def test_a_prompt_has_the_ids_of_its_own_template(place, adds_start):
    template = "{{ bos_token }}" * adds_start + TEMPLATE
    settings = {"template": template, "eos": "<|im_end|>", "adds_start": adds_start}
    folder = save_model("model", tokenizer=settings, eos_token_id=[END_OF_TURN, EOS])
    if place.endswith(".json"):
        (folder / "chat_template.jinja").unlink()
        edit_json(folder / place, chat_template=template)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    tokenizer = TrainedModel.load(folder).tokenizer
    assert encoder_of(tokenizer).prompt(QUESTION) == expected
    assert tokenizer.stop_ids == (END_OF_TURN, EOS, END_OF_TEXT, *[BOS] * adds_start)


@pytest.mark.parametrize("source", ["{% for m in messages %}", ""])
def test_a_faulty_template_leaves_plain_text_usable(capfd, source):
    save_model("model")
    Path("model/chat_template.jinja").write_text(source)
    assert TrainedModel.load("model").tokenizer.chat is None
    assert "template" in capfd.readouterr().err


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_generating_stops_at_each_eos_id(end):
    """The model writes `end`, and after that, letters."""
    settings = {"adds_start": True, "eos": "</s>"}
    folder = save_model("model", tokenizer=settings, eos_token_id=[EOS, END_OF_TURN])
    weights = {key: 0 * w for key, w in load_file(folder / "model.safetensors").items()}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    weights["model.norm.weight"] += 1
    embedding[BOS, 0] = head[end, 0] = 1
    embedding[torch.arange(len(embedding)) != BOS, 1] = head[64, 1] = 1
    save_file(weights, folder / "model.safetensors")
    trained = TrainedModel.load(folder)
    assert generate(trained, ["", "a"], 3, Sampling(temperature=0)) == ["", "aaa"]


def test_a_start_token_that_only_the_config_asks_for():
    folder = save_model("model", tokenizer={"eos": "</s>"}, eos_token_id=2)
    assert TrainedModel.load(folder).tokenizer.stop_ids == (EOS,)
    edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    assert TrainedModel.load(folder).tokenizer.stop_ids == (EOS, BOS)


def test_a_document_follows_the_start_token_and_is_followed_by_the_end_token():
    save_model("model", tokenizer={"adds_start": True, "eos": "</s>"})
    train = write_documents("train.jsonl", [letter * 3 for letter in "abcdefgh"])
    val = write_documents("val.jsonl", ["xyz", "zyx", "yzx"])
    data = LilmDataModule(train, val, seq_len=8, batch_size=1)
    data.use_tokenizer(TrainedModel.load("model").tokenizer)
    data.prepare("fit")
    for loader in (data.train_dataloader(), data.val_dataloader()):
        batch = next(iter(loader))
        inputs, targets = batch["inputs"][0].tolist(), batch["targets"][0].tolist()
        assert (inputs[::4], targets[3::4]) == ([BOS, BOS], [EOS, EOS])
        assert targets[:3] == inputs[1:4]


def test_named_templates_are_read_and_a_malformed_config_is_named():
    path = Path("tokenizer_config.json")
    for named in ({"default": TEMPLATE}, [{"name": "default", "template": TEMPLATE}]):
        path.write_text(json.dumps({"chat_template": named}))
        assert template_beside(path).source == TEMPLATE
    for odd in ({"chat_template": [{}]}, {"chat_template": ["a"]}, {"pad_token": {"id": 1}}):
        path.write_text(json.dumps(odd))
        with pytest.raises(UserError, match="is not a tokenizer's config"):
            template_beside(path)


def test_an_exports_tokenizer_still_ends_a_text_as_the_model_does():
    folder = save_model("base", tokenizer={"adds_start": True, "eos": "</s>"})
    original = ImportedModel(folder).tokenizer
    for name, text in tokenizer_files(original, 64).texts.items():
        Path(name).write_text(text)
    back = load_pretrained(".")
    assert (back.eot_id, back.closing_token) == (original.eot_id, "</s>")
    assert back.stop_ids == original.stop_ids


def test_tokens_that_only_the_config_lists_are_added_as_transformers_adds_them():
    folder = save_model("model", vocab_size=272)
    listed = {TOKENS: {"content": "<think>", "special": False, "normalized": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode("a<think>")
    assert ImportedModel(folder).tokenizer.encode("a<think>") == expected == [64, TOKENS]


def test_a_faulty_config_is_not_blamed_on_the_tokenizer_beside_it():
    (save_model("model") / "tokenizer_config.json").write_text("{,}")
    with pytest.raises(UserError, match=r"tokenizer_config\.json is not a tokenizer's config"):
        load_pretrained("model")
