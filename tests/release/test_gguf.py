import re
import subprocess
from pathlib import Path

import gguf
import pytest

from lilm_lightning.checkpoints.stock import gguf_layout
from lilm_lightning.data.tokens.chat_export import gguf_template
from lilm_lightning.data.tokens.chat_setup import for_chat
from lilm_lightning.data.tokens.gguf_record import read_gguf
from lilm_lightning.errors import UserError
from lilm_lightning.release import Sampling, TrainedModel, generate
from lilm_lightning.release.export.self_check import Agreement, own_logits
from lilm_lightning.release.export.stock import llama_cpp
from lilm_lightning.release.export.stock.outlook import export_outlook
from lilm_lightning.release.export.to_gguf import export_gguf
from tests.published_models import BOS, EOS, save_model
from tests.records import checkpoints
from tests.release import runtimes
from tests.release.families import tokenizer_of
from tests.release.runtimes import MAPPINGS, ODD_SHAPES, enlarged, random_model, trained_model
from tests.texts import random_documents, tiny_experiment, write_documents

FILE = Path("tiny.gguf")


@pytest.fixture
def real():
    runtimes.require("llama-results")


def agreement(trained, dtype):
    file = Path(f"{dtype}.gguf")
    export_gguf(trained, file, dtype)
    text = runtimes.UNSEEN_TEXT[:127]
    ids, theirs = llama_cpp.logits(file, text, 256)
    assert ids == [trained.tokenizer.eot_id, *text.encode()]
    return Agreement.between(own_logits(trained, ids), theirs)


def metadata(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_llama_cpp_computes_the_trained_model(real, mapping):
    trained = trained_model(mapping)
    assert agreement(trained, "f32").largest_error < 1e-4
    assert 0 < agreement(trained, "bf16").mean_kl < 1e-4
    assert 0 < agreement(trained, "q8_0").mean_kl < 1e-3
    assert metadata("f32.gguf")["general.architecture"].removesuffix("hybrid") == mapping
    (ours,) = generate(trained, ["def wrap("], 24, Sampling(temperature=0))
    assert len(ours) == 24
    assert runtimes.greedy_text("f32.gguf", "def wrap(", 24) == ours


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_llama_cpp_computes_the_four_bit_weights_as_they_are_read_back(real, mapping):
    trained = trained_model(mapping)
    checked = export_gguf(trained, FILE, "q4_0", check=True)[-1]
    rounding = float(re.search(r"mean KL (\S+)\.", checked)[1])
    assert 10 * rounding < agreement(trained, "q4_0").mean_kl < 2e-2


@pytest.mark.parametrize("is_tied", [False, True])
def test_four_bits_are_those_of_llama_quantize(real, is_tied):
    trained = random_model(**MAPPINGS["llama"] | {"tie_embeddings": is_tied})
    for dtype in ("f32", "q4_0"):
        export_gguf(trained, Path(f"{dtype}.gguf"), dtype)
    subprocess.run(["llama-quantize", "f32.gguf", FILE, "Q4_0"], check=True, capture_output=True)
    ours, theirs = ({t.name: t for t in gguf.GGUFReader(f).tensors} for f in ("q4_0.gguf", FILE))
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.data.tobytes() == theirs[name].data.tobytes(), name


def test_rows_that_are_not_whole_blocks_keep_16_bits(real):
    trained = random_model(**MAPPINGS["llama"], intermediate_size=40)
    assert "mean KL" in export_gguf(trained, FILE, "q4_0", check=True)[-1]
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(FILE).tensors}
    assert [kinds[f"blk.0.ffn_{part}.weight"] for part in ("up", "down")] == ["Q4_0", "BF16"]


def test_the_file_has_no_path_no_secret_and_no_held_out_text(command):
    Path("private").mkdir()
    write_documents("private/secret.jsonl", [f"confidential {t}" for t in random_documents(40)])
    corpus = Path("private/secret.jsonl").resolve()
    command("fit", tiny_experiment(), f"--data.train={corpus}", "--tags.api_key=hunter2")
    command("export", "--ckpt_path=tiny", "--out", FILE, "--dtype=q4_0", "--skip_check")
    record = read_gguf(FILE)[1]
    assert record["history"]["divisions"] and not record["history"]["hold_out"]
    for text in (str(record), FILE.read_text("latin-1")):
        assert not re.search(f"private|secret|confidential|hunter2|{Path.cwd().name}", text)


@pytest.mark.parametrize("mapping", ["granite", "qwen35"])
@pytest.mark.parametrize(("stream", "conv"), [(1e-2, 1), (50, 30), (2e4, 1e3)])
def test_the_constants_hold_at_any_scale(real, mapping, stream, conv):
    trained = enlarged(trained_model(mapping), stream, conv)
    assert agreement(trained, "f32").largest_error < 1e-4
    assert agreement(trained, "bf16").mean_kl < 1e-4
    assert agreement(trained, "q8_0").mean_kl < 1e-3


@pytest.mark.parametrize("shape", ODD_SHAPES)
def test_odd_shapes_are_exact_too(real, shape):
    trained = random_model(**ODD_SHAPES[shape])
    assert agreement(trained, "f32").largest_error < 1e-4
    assert agreement(trained, "q8_0").mean_kl < 2e-2


@pytest.mark.parametrize(
    ("mapping", "key"),
    [
        ("granite", "granitehybrid.ssm.conv_kernel"),
        ("qwen35", "qwen35.ssm.conv_kernel"),
        ("lfm2", "lfm2.shortconv.l_cache"),
    ],
)
@pytest.mark.parametrize(("size", "stored"), [(1, 3), (2, 3), (4, 4), (7, 9), (10, 15), (16, 16)])
def test_a_conv_gets_a_width_that_cuda_has_or_the_export_says_so(mapping, key, size, stored):
    trained = random_model(**MAPPINGS[mapping], kernel_size=size)
    lines = export_gguf(trained, FILE)
    assert metadata(FILE)[key] == stored
    for said in (lines[-1], export_outlook(trained.model.config, None)["gguf"]):
        assert ("aborts on CUDA" in said) == (size > 15)


def test_a_runs_name_does_not_change_how_llama_cpp_splits_text(real):
    trained = random_model(for_chat(tokenizer_of("bytes")))
    trained.checkpoint.settings = {"name": "distil-Phi3"}
    assert "and a conversation" in export_gguf(trained, FILE, check=True)[-1]
    assert metadata(FILE)["general.basename"] == "distil-Phi3"


def test_the_command_checks_its_file(real, run, command):
    printed = command("export", "--ckpt_path", run, "--out", FILE, "--dtype=q8_0").out
    assert "Checked in llama.cpp: the same tokens" in printed
    assert "mean KL" in printed


@pytest.mark.parametrize("family", ["bytes", "byte-level", "byte-fallback"])
def test_a_chat_model_has_its_template_and_stop_tokens(real, family):
    tokenizer = for_chat(tokenizer_of(family))
    assert "and a conversation" in export_gguf(random_model(tokenizer), FILE, check=True)[-1]
    stored = metadata(FILE)
    assert stored["tokenizer.chat_template"] == gguf_template(tokenizer.chat)
    assert stored["tokenizer.ggml.eos_token_id"] == tokenizer.token_id("<|im_end|>")
    assert stored["tokenizer.ggml.eot_token_id"] == tokenizer.eot_id


def test_an_imported_model_keeps_its_own_start_and_end(real):
    save_model("theirs", tokenizer={"adds_start": True, "eos": "</s>"}, eos_token_id=EOS)
    export_gguf(TrainedModel.load("./theirs", device="cpu"), FILE, check=True)
    stored = metadata(FILE)
    assert [stored[f"tokenizer.ggml.{end}_token_id"] for end in ("bos", "eos")] == [BOS, EOS]


@pytest.mark.parametrize("dtype", ["f32", "q8_0", "q4_0"])
def test_a_file_that_computes_another_model_is_not_kept(real, monkeypatch, dtype):
    monkeypatch.setattr(gguf_layout, "paired_in_halves", lambda name, weight, config: weight)
    with pytest.raises(UserError, match="computes another model"):
        export_gguf(random_model(**MAPPINGS["qwen3"]), Path("new", FILE), dtype, check=True)
    assert not Path("new").exists()


def test_a_file_that_llama_cpp_cannot_load_is_not_kept(real, monkeypatch):
    monkeypatch.setitem(gguf_layout.Layout.names, "norm2.weight", "other.weight")
    with pytest.raises(UserError, match=r"llama-results failed(.|\n)*--skip_check"):
        export_gguf(random_model(), FILE, check=True)
    assert not FILE.exists()


def test_it_needs_no_llama_cpp_and_says_so(run, command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    printed = command("export", "--ckpt_path", run, "--out=out", "--format=gguf").out
    assert "Not checked" in printed
    names = {path.name for path in Path("out").iterdir()}
    assert names == {"model.gguf", "Modelfile", "README.md", "SHA256SUMS"}
    stored = metadata("out/model.gguf")
    assert stored["tokenizer.ggml.eos_token_id"] == 256
    assert len(stored["tokenizer.ggml.tokens"]) == 257
    assert f"num_ctx {stored['granitehybrid.context_length']}" in Path("out/Modelfile").read_text()


def test_the_card_counts_the_filler():
    trained = random_model(**MAPPINGS["granite"])
    export_gguf(trained, Path("out"), "q8_0")
    total = sum(int(tensor.n_elements) for tensor in gguf.GGUFReader("out/model.gguf").tensors)
    own = sum(weight.numel() for weight in trained.model.parameters()) - 2 * 50 * 64
    for text in (Path("out/README.md").read_text(), str(metadata("out/model.gguf"))):
        assert f"{total:,} parameters, {total - own:,} of them filler" in text
    assert "none of them filler" in export_gguf(random_model(**MAPPINGS["lfm2"]), FILE)[0]


def test_nothing_else_is_replaced(run, command):
    def export(checkpoint, out, *flags, code=0):
        flags = ("--format=gguf", "--skip_check", *flags)
        return command("export", "--ckpt_path", checkpoint, "--out", out, *flags, code=code).err

    for out in (FILE, "folder"):
        export(run, out)
        export(run, out)
    before = FILE.read_bytes()
    assert "is there already" in export(checkpoints(run)[0], FILE, code=1)
    assert "another --format or --dtype" in export(run, "folder", "--dtype=bf16", code=1)
    assert "another --format" in command("export", "--ckpt_path", run, "--out=folder", code=1).err
    Path("mine.Modelfile").write_text("FROM mine")
    assert "mine.Modelfile is there" in export(run, "mine.gguf", code=1)
    assert FILE.read_bytes() == before
    assert not [*Path().glob(".lilm-*"), *Path().glob("mine.gguf")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dtype=q8_0"], "needs --format gguf"),
        (["--dtype=q4_0"], "needs --format gguf"),
        (["--format=gguf", "--held_out=a.txt"], "Give one of those"),
        (["--format=gguf", "--mlflow"], "lilm only"),
    ],
)
def test_flags_that_do_not_go_together(command, flags, message):
    assert message in command("export", "--ckpt_path=last", "--out=out", *flags, code=1).err
