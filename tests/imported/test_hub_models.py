"""Models by name: from a Hub on loopback, and SmolLM2 from the real one."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from huggingface_hub import constants

from lilm_lightning.checkpoints.hub.download import is_hub_model
from lilm_lightning.data.read.remote import UnreachableError
from lilm_lightning.release import TrainedModel
from tests.published_models import save_model, their_model
from tests.records import only_run, runs
from tests.texts import random_documents, write_documents

NAME, COMMIT = "owner/tiny", "c0" * 20
FIT = ["--data.train=a.jsonl", "--data.batch_size=2", "--trainer.logger=false"]


@pytest.fixture
def hub(monkeypatch, isolated):
    """Serves the folder `served` as owner/tiny. Gives the server, whose `asked` are the paths."""

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(self.path)
            repo, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            file = served / name
            is_there = repo == NAME and revision in ("main", COMMIT) and file.is_file()
            body = file.read_bytes() if is_there else b""
            self.send_response(200 if is_there else 404 if repo == NAME else 401)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    served = save_model("served", shard="10KB").resolve()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Files)
    server.asked, url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub-cache").resolve()))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    write_documents("a.jsonl", random_documents(40))
    yield server
    server.shutdown()
    server.server_close()


def test_a_name_is_pinned_and_fetched_once_and_a_run_needs_it_no_more(hub, command):
    command("plan", f"--ckpt_path={NAME}", *FIT, "--trainer.max_steps=2")
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    command("fit", f"--model.init_from={NAME}", *FIT, "--trainer.max_steps=2")
    settings = yaml.safe_load((only_run("lilm") / "config.yaml").read_text())
    assert settings["model"]["init_from"] == settings["data"]["tokenizer"] == f"{NAME}@{COMMIT}"

    hub.asked.clear()
    for name in (NAME, f"{NAME}@{COMMIT}"):
        loaded, local = (TrainedModel.load(n).model.state_dict() for n in (name, "served"))
        torch.testing.assert_close(loaded, local, rtol=0, atol=0)
    shutil.rmtree("hub-cache")
    shutil.rmtree("cache")
    command("fit", "--ckpt_path=lilm", f"--model.init_from={NAME}", "--trainer.max_steps=3")
    command("generate", "--ckpt_path=lilm", "--max_new_tokens=1")
    assert len(runs("lilm")) == 2
    assert hub.asked == []


def test_an_architecture_is_refused_before_its_weights_are_fetched(hub, command):
    Path("served/config.json").write_text('{"model_type": "gemma3"}')
    assert "'gemma3'" in command("generate", f"--ckpt_path={NAME}", code=1).err
    assert {Path(path).name for path in hub.asked} == {"config.json"}


@pytest.mark.parametrize("name", ["owner/tinny", f"{NAME}@v9", f"{NAME}@{'0' * 40}"])
def test_a_typo_is_named_at_once(hub, command, name):
    error = command("fit", f"--model.init_from={name}", *FIT, code=1).err
    assert name in error
    assert "Hub" in error
    assert len(hub.asked) == 1


def test_what_looks_local_stays_off_the_network(hub, command):
    for folder in ("runs/mine", "runs/studies/width", "models/base"):
        Path(folder).mkdir(parents=True)
    local = ["runs/mien", "mine/last", "width/wide", "studies/wdith", "models/bsae"]
    local += ["gone/20270101-000000-abcdef", "gone/step-1.ckpt", "./gone/base", "a/b/c", "mien"]
    for name in local:
        assert "no checkpoint or run" in command("generate", f"--ckpt_path={name}", code=1).err
    assert hub.asked == []
    assert is_hub_model("models/base@main", Path("runs"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SmolLM2-135M", "SmolLM2-135M-Instruct"])
def test_smollm2(name):
    name = f"HuggingFaceTB/{name}"
    try:
        ours = TrainedModel.load(name, device="cpu")
    except UnreachableError:
        pytest.skip("The Hub is out of reach.")
    text = "The capital of Japan is 東京, and 12 × 12 = 144."  # noqa: RUF001
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    assert ours.tokenizer.encode(text) == ids
    assert ours.tokenizer.eot_id == 0
    ids, theirs = torch.tensor([ids]), their_model(name)
    # float32 is itself more than 1e-4 off here, so both must round alike, in torch's own products.
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        torch.testing.assert_close(ours.model(ids), theirs(ids).logits, rtol=0, atol=1e-4)
    with torch.no_grad():
        exact = theirs.double()(ids).logits
        assert (ours.model(ids) - exact).abs().max() < 2e-5 * exact.abs().max()
