"""Data behind a link whose path is its secret."""

import shlex
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.processes import QUICK, callback, lightning
from tests.records import info, only_run

TOKENS = ("q7Rk2mXw9ZpL4vBn3Hs8", "Zx4Tb8Kq1Lm6Wd0Ye5Cu")


@pytest.fixture
def links(isolated):
    """Two that look alike once they are redacted."""
    for token in TOKENS:
        Path("site", token).mkdir(parents=True)
        lines = (f"{number * ord(token[0])} is a multiple\n\n" for number in range(600))
        Path("site", token, "a.txt").write_text("".join(lines))
    handler = partial(SimpleHTTPRequestHandler, directory=Path("site").resolve())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield [f"http://127.0.0.1:{server.server_port}/{token}/a.txt" for token in TOKENS]
        server.shutdown()


@pytest.mark.slow
def test_a_run_resumes_in_every_way_and_never_stores_or_shows_the_link(links):
    Path("links.yaml").write_text(f"data.train: [{', '.join(links)}]\ntrainer.max_steps: 5")
    said = []

    def fit(*words, stop=None, code=143):
        stops = [callback("Signal", step=stop)] if stop else []
        done = lightning("fit", *words, *stops, code=code)
        said.append(done.stdout + done.stderr)
        return said[-1]

    printed = fit(*QUICK, f"--data.train=[{', '.join(links)}]", "--trainer.max_steps=5", stop=1)
    again = shlex.split(printed.partition("Resume with: lightning fit")[2].splitlines()[0])
    assert "Continuing" in fit(*again, stop=2)
    assert "Continuing" in fit("--name=smoke", "--ckpt_path=last", stop=3)
    shutil.rmtree("cache")
    assert "Give the whole URL again" in fit("--name=smoke", "--ckpt_path=last", code=1)
    assert "Continuing" in fit(
        *QUICK, "--config=links.yaml", "--name=smoke", "--ckpt_path=last", code=0
    )
    assert info(only_run())["status"] == "FINISHED"
    assert "cannot be fetched" in fit(*QUICK, f"--data.train={links[0]}.gone.txt", code=1)
    files = [path for folder in ("runs", "cache") for path in Path(folder).rglob("*")]
    everything = repr([said, files, [path.read_bytes() for path in files if path.is_file()]])
    assert not any(token in everything for token in TOKENS)
