"""Llama 3.2 and Qwen2.5: their published settings around a few random weights."""

import json
import unicodedata
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from lilm_lightning.checkpoints.hub.config import lilm_config
from lilm_lightning.checkpoints.stock.architecture import Inexact
from lilm_lightning.data.tokens.chat_encoder import encoder_of
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.model.cache import Cache
from lilm_lightning.model.rope import rotation_at
from lilm_lightning.release import TrainedModel
from lilm_lightning.release.export.self_check import TEXT, own_logits
from lilm_lightning.release.export.stock import llama_cpp
from lilm_lightning.release.export.stock.outlook import export_outlook
from lilm_lightning.release.export.to_folder import export
from lilm_lightning.release.export.to_gguf import export_gguf
from tests.chats import with_template
from tests.dialogues import random_dialogues, write_dialogues
from tests.published_models import TEMPLATE, edit_json, save_model, their_model
from tests.release import runtimes
from tests.release.families import tokenizer_of
from tests.release.test_chat_servers import ask, llama_server
from tests.release.test_gguf_vocabulary import LLAMA_3, QWEN
from tests.texts import random_documents, write_documents

# Of Llama-3.2-1B and Qwen2.5-0.5B.
SIZES = {
    "llama": {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
    | {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen2": {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864}
    | {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2},
}
SETTINGS = {
    "llama": {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    | {
        "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192}
        | {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "qwen2": {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    | {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 21},
}
# In the order of `Tokenizer.stop_ids`: the last one starts a text.
STOPS = {
    "llama": ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>", "<|begin_of_text|>"],
    "qwen2": ["<|im_end|>", "<|endoftext|>"],
}
DATED = (
    "{{ bos_token }}{{ date_string if date_string is defined else strftime_now('%d %b %Y') }}"
) + TEMPLATE.replace("im_end", "eot_id")
QUESTION = [{"role": "user", "content": "Why?"}]
IDS = torch.randint(256, (2, 200), generator=torch.Generator().manual_seed(0))
both = pytest.mark.parametrize("kind", SETTINGS)


def published_config(kind):
    return {"model_type": kind, "tie_word_embeddings": True} | SIZES[kind] | SETTINGS[kind]


def save_instruct_model(kind):
    """Writes `base`, with an embedding padded past its tokenizer. Gives transformers' model."""
    is_llama, stops = kind == "llama", STOPS[kind]
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=is_llama))
    words = pre_tokenizers.Split(Regex(LLAMA_3 if is_llama else QWEN), "isolated")
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, in_bytes])
    backend.normalizer = None if is_llama else normalizers.NFC()
    backend.decoder = decoders.ByteLevel()
    options = {"vocab_size": 300, "initial_alphabet": in_bytes.alphabet(), "show_progress": False}
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(**options))
    backend.add_special_tokens([*stops, "<|im_start|>", "<|spare_pad|>"])
    ends = [backend.token_to_id(token) for token in stops]
    if is_llama:
        start = stops[-1], ends.pop()
        backend.post_processor = processors.TemplateProcessing(
            single=f"{start[0]} $A", special_tokens=[start]
        )
    shape = {"vocab_size": 320, "hidden_size": 32, "tie_word_embeddings": True}
    save_model("base", kind, torch.bfloat16, **shape, eos_token_id=ends)
    edit_json("base/config.json", ["rope_parameters", "layer_types"], **SETTINGS[kind])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=stops[-1] if is_llama else None,
        eos_token=stops[0],
        chat_template=DATED if is_llama else TEMPLATE,
    ).save_pretrained("base")
    return their_model("base").requires_grad_(False)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("kind", "count"), [("llama", 1_235_814_400), ("qwen2", 494_032_768)])
def test_the_published_config_gives_the_published_size(kind, count):
    with torch.device("meta"):
        model = LilmModel(lilm_config(published_config(kind)))
        assert model(torch.zeros(1, 4, dtype=torch.long)).shape == (1, 4, model.config.vocab_size)
    assert sum(weight.numel() for weight in model.parameters()) == count


def test_the_angles_match_over_the_whole_context_also_under_autocast():
    config, positions = published_config("llama"), torch.arange(131071, 0, -257)
    with torch.autocast("cpu", torch.bfloat16):
        ours = rotation_at(positions, lilm_config(config))
    rotary = LlamaRotaryEmbedding(transformers.AutoConfig.for_model(**config))
    for table, expected in zip(ours, rotary(torch.zeros(1), positions[None]), strict=True):
        assert_close(table[:, 0], expected[0, :, :32])


@both
@torch.no_grad()
def test_logits_match_whole_from_the_cache_and_packed(kind):
    theirs = save_instruct_model(kind)
    ours, expected = TrainedModel.load("base", device="cpu").model, theirs(IDS).logits
    assert_close(ours(IDS), expected)
    cache = Cache()
    pieces = [ours(piece, cache=cache) for piece in IDS.split([150, 48, 1, 1], dim=1)]
    assert_close(torch.cat(pieces, dim=1), expected)
    documents = torch.arange(2).repeat_interleave(IDS.size(1))[None]
    assert_close(ours(IDS.view(1, -1), documents=documents).view_as(expected), expected)


@both
def test_it_starts_stops_and_is_asked_as_published_on_any_day(kind):
    save_instruct_model(kind)
    ours = TrainedModel.load("base").tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained("base")
    assert [ours.spelling(token) for token in ours.stop_ids] == STOPS[kind]
    assert ours.encode(TEXT) == theirs.encode(TEXT, add_special_tokens=False)
    then = {"add_generation_prompt": True, "date_string": "26 Jul 2024"}
    expected = theirs.apply_chat_template(QUESTION, **then)["input_ids"]
    assert encoder_of(ours).prompt(QUESTION) == expected


@both
def test_a_fine_tune_keeps_the_function_through_its_checkpoint_and_exports(command, kind):
    expected = save_instruct_model(kind)(IDS).logits
    write_dialogues("chats.jsonl", random_dialogues(20, 0, 1))
    flags = ["--data.train=chats.jsonl", "--data.batch_size=2", "--data.seq_len=256"]
    flags += ["--trainer.max_steps=1", "--trainer.logger=false", "--model.optimizer.lr=0"]
    command("fit", "--model.init_from=base", *flags, "--name=tuned")
    assert_close(TrainedModel.load("tuned", device="cpu").model(IDS), expected)
    for form in ("lilm", "transformers"):
        flags = ["--ckpt_path=tuned", f"--format={form}", f"--out={form}-out"]
        printed = command("export", *flags)
        assert "Checked in transformers" in printed.out + printed.err
        load = transformers.AutoModelForCausalLM.from_pretrained
        logits = load(f"{form}-out", trust_remote_code=form == "lilm")(IDS).logits
        assert_close(logits, expected[..., : logits.size(-1)])
    assert json.loads(Path("transformers-out/config.json").read_text())["model_type"] == kind
    assert_close(TrainedModel.load("transformers-out", device="cpu").model(IDS), logits)


@pytest.mark.parametrize(("kind", "splitter"), [("llama", "llama-bpe"), ("qwen2", "qwen2")])
def test_llama_cpp_computes_what_transformers_does(command, kind, splitter):
    runtimes.require("llama-results")
    theirs = save_instruct_model(kind)
    printed = command("export", "--ckpt_path=base", "--out=base.gguf")
    assert "logits within" in printed.out + printed.err
    assert ("form NFC" in printed.out + printed.err) == (kind == "qwen2")
    fields = gguf.GGUFReader("base.gguf").fields
    assert fields["general.architecture"].contents() == kind
    assert fields["tokenizer.ggml.pre"].contents() == splitter
    tokenizer, text = TrainedModel.load("base").tokenizer, unicodedata.normalize("NFC", TEXT)
    assert llama_cpp.token_ids(Path("base.gguf"), text) == tokenizer.encode(text)
    ids, logits = llama_cpp.logits(Path("base.gguf"), "z" * 200, 256)
    assert_close(logits, theirs(torch.tensor([ids])).logits[0, :, : tokenizer.vocab_size])


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [None, {"date_string": "01 May 2025"}])
def test_llama_server_writes_the_date_of_training_and_not_its_own(arguments):
    tokenizer = with_template(DATED, None, arguments)
    export_gguf(runtimes.random_model(tokenizer, **runtimes.ATTENTION), Path("chat.gguf"))
    with llama_server("chat.gguf") as server:
        prompt = ask(server, "/apply-template", messages=QUESTION)["prompt"]
    assert (arguments["date_string"] if arguments else "26 Jul 2024") in prompt


def test_plan_counts_the_biases_as_parameters_and_not_as_flops(command):
    count = save_instruct_model("qwen2").num_parameters()
    write_documents("a.jsonl", random_documents(40))
    flags = ["--ckpt_path=base", "--data.train=a.jsonl", "--data.seq_len=16"]
    printed = command("plan", *flags, "--trainer.max_steps=2").out
    assert f"{count:,}" in printed
    assert "yes, as Qwen2 (text must be" in printed
    model = TrainedModel.load("base").model
    without = LilmModel(replace(model.config, qkv_bias=False))
    assert model.flops_per_token(16) == without.flops_per_token(16)


def test_new_biases_start_at_zero_and_learn_without_decay_or_muon():
    sizes = {"vocab_size": 256, "n_layer": 1, "n_conv_layers": 0, "intermediate_size": 8}
    model = LilmModel(LilmConfig(**sizes, n_embd=32, n_head=4, qkv_bias=True))
    biases = {weight for name, weight in model.named_parameters() if name.endswith("bias")}
    assert len(biases) == 3
    assert biases <= set(model.parameter_roles()["no_decay"])
    F.cross_entropy(model(IDS).flatten(0, 1), IDS.flatten()).backward()
    assert all(bias.grad.any() and not bias.any() for bias in biases)


def test_transformers_would_replace_another_tokenizer_so_qwen2_refuses_it(monkeypatch):
    trained = runtimes.random_model(**runtimes.ATTENTION, qkv_bias=True)
    with pytest.raises(Inexact, match=r"data\.tokenizer"):
        export(trained, Path("out"), stock=True)
    monkeypatch.setattr(f"{export.__module__}.require_same_splitting", lambda *_: None)
    export(trained, Path("out"), stock=True)
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    assert theirs.encode(TEXT, add_special_tokens=False) != trained.tokenizer.encode(TEXT)


@pytest.mark.parametrize("mapping", ["qwen3", "lfm2", "granite"])
@torch.no_grad()
def test_any_class_of_transformers_takes_the_scaling(mapping):
    scaling = {"rope_factor": 4.0, "rope_original_len": 64, "rope_high_freq_factor": 5.0}
    trained, ids = runtimes.random_model(**runtimes.MAPPINGS[mapping], **scaling), IDS[:1]
    export(trained, Path("out"), stock=True)
    assert_close(their_model("out")(ids).logits[0], own_logits(trained, ids[0].tolist()))


@pytest.mark.parametrize(
    ("options", "in_transformers", "in_gguf"),
    [
        ({"qkv_bias": True}, "data.tokenizer", "as Qwen2"),
        ({"qkv_bias": True, "head_width": 32}, "data.tokenizer", "config.head_width"),
        ({"qkv_bias": True, "qk_norm": True}, "config.qkv_bias", "config.qkv_bias"),
        ({"qkv_bias": True, "n_conv_layers": 1}, "config.qkv_bias", "config.qkv_bias"),
        ({"rope_factor": 2, "qkv_bias": True}, "data.tokenizer", "config.rope_factor"),
        ({"rope_factor": 2, "qk_norm": True}, "as Qwen3", "config.rope_factor"),
        ({"rope_factor": 2, "n_conv_layers": 1}, "as Granite", "config.rope_factor"),
    ],
)
def test_the_architecture_or_the_obstacle(options, in_transformers, in_gguf):
    outlook = export_outlook(LilmConfig(**{"n_conv_layers": 0} | options), tokenizer_of("bytes"))
    for format, expected in (("transformers", in_transformers), ("gguf", in_gguf)):
        assert expected in outlook[format]
        assert outlook[format].startswith("yes") == expected.startswith("as ")
