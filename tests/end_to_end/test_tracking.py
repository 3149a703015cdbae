import base64
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path

import pytest
import yaml

from lilm_lightning.config.trainer_settings import REFUSED_KEYS
from lilm_lightning.config.yaml_file import flatten
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.mlflow.background import BackgroundSync
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from tests.end_to_end.servers import Gateway, mlflow_server
from tests.processes import SMOKE, Command, callback, fit, free_port, lightning, wait_until
from tests.records import assert_identical, curve, info, mlflow_curve, mlflow_runs, only_run, runs

PASSWORD = "hunter2-s3cret"


def assert_same_curves(client, tracked, run):
    expected = {key: curve(run, key) for key in tracked.data.metrics}
    tokens = curve(run, "train/tokens")
    expected["train/tokens_at_validation"] = {step: tokens[step] for step in curve(run, "val/loss")}
    assert {key: mlflow_curve(client, tracked, key) for key in expected} == expected


def test_a_smoke_fit_is_quiet_and_fully_tracked():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "start"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    command = [sys.executable, "-m", "lilm_lightning", "fit", *SMOKE]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    run = only_run()
    client, (tracked,) = mlflow_runs()
    expected_starts = ("33,152 parameters", "30 steps of", "step ", "Tokenizing", "python-stdlib")
    assert [s for s in done.stderr.splitlines() if s and not s.startswith(expected_starts)] == []
    for shown in ("val/perplexity", "step-0000030.ckpt", "mlflow ui", tracked.info.run_id):
        assert shown in done.stdout
    assert curve(run)[30] < curve(run)[1] - 2

    assert (tracked.info.run_name, tracked.info.status) == ("smoke", "FINISHED")
    assert_same_curves(client, tracked, run)
    assert "/runs?viewStateShareKey=lilm-fit&" in done.stdout
    assert list(curve(run, "val/bits_per_byte")) == [15, 30]
    assert {"train/lr", "perf/tokens_per_second", "perf/peak_memory_gb"} < set(tracked.data.metrics)
    params, tags = tracked.data.params, tracked.data.tags
    settings = flatten(yaml.safe_load((run / "config.yaml").read_text()))
    settings = {key: value for key, value in settings.items() if value not in (None, [])}
    expected = {key.replace("data.train.", "data.train.python-stdlib.") for key in settings}
    assert set(params) == expected - {f"trainer.{key}" for key in REFUSED_KEYS} | {"data.train"}
    assert params["seed_everything"] == "1" and params["model.optimizer.lr"] == "0.01"
    assert params["model.config.vocab_size"] == "257"
    assert params["trainer.precision"] in ("32-true", "bf16-mixed")
    assert tags["mlflow.source.git.commit"] == commit
    assert tags["version.torch"] and tags["hardware.device"] and tags["data.train.fingerprint"]
    assert not Path("mlruns").exists()

    artifact = client.download_artifacts(tracked.info.run_id, "config.yaml", str(Path.cwd()))
    lightning("fit", "--config", artifact, "--trainer.logger=false")
    assert_identical(*runs())


def test_resumes_continue_one_mlflow_run_with_a_true_status(store):
    command = ["fit", *SMOKE, "--ckpt_path=last", callback("LogOwnMetric")]

    def status():
        return [run.info.status for run in mlflow_runs()[1]]

    lightning(*command, callback("Signal", step=4), code=143)
    assert status() == ["KILLED"]
    paused = Command(*command, callback("Pause", step=20))
    wait_until(lambda: status() == ["RUNNING"] and Path("paused").exists())
    paused.kill()
    wait_until(lambda: status() == ["KILLED"])
    lightning(*command, callback("Crash", step=18), code=1)
    assert status() == ["FAILED"]
    lightning(*command)
    client, (tracked,) = mlflow_runs()
    assert tracked.info.status == "FINISHED"
    assert mlflow_curve(client, tracked) == curve(only_run())
    assert list(curve(only_run())) == list(range(1, 31))
    assert tracked.data.metrics["own/answer _x_"] == 42

    lightning(*command, "--trainer.max_steps=32")
    assert mlflow_runs()[1][1].data.tags["parent.mlflow_run_id"] == tracked.info.run_id


@pytest.mark.parametrize(("setting", "is_off"), [(None, True), ("false", False)])
def test_telemetry_is_off_unless_turned_on(setting, is_off):
    os.environ.pop("MLFLOW_DISABLE_TELEMETRY")
    code = "import lilm_lightning.runs, os; print(os.environ['MLFLOW_DISABLE_TELEMETRY'])"
    environment = os.environ | ({"MLFLOW_DISABLE_TELEMETRY": setting} if setting else {})
    shown = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert (shown.strip() == "true") is is_off


def test_after_a_hard_kill_and_a_resume_that_rounds_otherwise_mlflow_has_the_runs_values(store):
    command = ["fit", *SMOKE, "--ckpt_path=last", "--checkpoint_every=10"]
    paused = Command(*command, callback("Pause", step=18))
    wait_until(Path("paused").exists)
    before = curve(only_run())
    paused.kill()
    wait_until(lambda: [run.info.status for run in mlflow_runs()[1]] == ["KILLED"])
    lightning(*command, "--data.micro_batch_size=4")
    client, (tracked,) = mlflow_runs()
    assert curve(only_run())[17] != before[17]
    assert_same_curves(client, tracked, only_run())


def test_the_background_sync_outlives_its_terminal(store):
    run = RunFolder.create(Path("runs"), RunInfo("x", tags={"to@say": "a"}), {"name": "x"})
    reader, writer = os.pipe()
    command = [sys.executable, "-m", "lilm_lightning.runs.mlflow.background", run.path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writer}
    os.close(reader)
    with subprocess.Popen(command, **pipes) as sender:
        os.close(writer)
        wait_until(lambda: mlflow_runs()[1])
        sender.send_signal(signal.SIGHUP)
        run.metrics.append(1, {"a": 1})
        run.update("KILLED")
        assert b"mlflow ui" in sender.communicate()[0] and sender.returncode == 0
    assert [(r.info.status, r.data.metrics) for r in mlflow_runs()[1]] == [("KILLED", {"a": 1})]


def test_a_trainer_that_is_slow_to_die_is_reported_as_killed(store):
    run = RunFolder.create(Path("runs"), RunInfo("x"), {"name": "x"})
    command = [sys.executable, "-m", "lilm_lightning.runs.mlflow.background", run.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as sender:
        wait_until(lambda: mlflow_runs()[1])
        sender.stdin.close()
        time.sleep(2)
        run.release()
    assert [tracked.info.status for tracked in mlflow_runs()[1]] == ["KILLED"]


def assert_no_password(*commands):
    assert not any(PASSWORD in command.stdout + command.stderr for command in commands)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == []


@pytest.mark.parametrize("scheme", ["http", "postgresql"])
def test_an_unreachable_store_loses_nothing_and_leaks_nothing(store, scheme):
    uri = {"MLFLOW_TRACKING_URI": f"{scheme}://ann:{PASSWORD}@127.0.0.1:{free_port()}/db"}
    trained = lightning("fit", *SMOKE, env=uri)
    assert f"lightning sync {only_run()}" in trained.stdout
    refused = lightning("sync", only_run(), env=uri, code=1)
    assert "Cannot record" in refused.stderr
    lightning("sync", "runs")
    client, (tracked,) = mlflow_runs()
    assert mlflow_curve(client, tracked) == curve(only_run())
    assert_no_password(trained, refused)


@contextmanager
def slow_gateway(port):
    """Asks for the password, and takes a second for each request."""
    expected = "Basic " + base64.b64encode(f"ann:{PASSWORD}".encode()).decode()

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            time.sleep(1)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers["Authorization"] != expected:
                return self.send_error(401)
            upstream = http.client.HTTPConnection("127.0.0.1", port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            self.send_response(reply.status)
            self.end_headers()
            self.wfile.write(reply.read())

        do_GET = do_POST = do_PUT = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as gateway:
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        yield gateway.server_port
        gateway.shutdown()


@pytest.mark.slow
def test_a_server_that_is_down_then_dies_then_is_slow(store):
    port = free_port()
    uri = f"http://127.0.0.1:{port}"

    def arrived():
        client, tracked = mlflow_runs()
        return mlflow_curve(client, tracked[0]) if tracked else {}

    pauses = [callback("Pause", step=step) for step in (5, 10, 20)]
    training = Command("fit", *SMOKE, *pauses, env={"MLFLOW_TRACKING_URI": uri})
    wait_until(lambda: Path("paused").exists() and "Cannot record" in training.stderr)
    with mlflow_server(port=port):
        # The outage is over once a whole upload has worked, and only the next one shows that.
        wait_until(lambda: 4 in arrived() and any(Path("mlartifacts").rglob("config.yaml")))
        Path("paused").unlink()
        wait_until(lambda: 9 in arrived() and Path("paused").exists())
    Path("paused").unlink()
    wait_until(lambda: 19 in curve(only_run()) and Path("paused").exists())
    wait_until(lambda: training.stderr.count("Cannot record") == 2)
    with mlflow_server(port=port), slow_gateway(port) as gateway:
        Path("paused").unlink()
        assert f"MLflow: {uri}/#/experiments" in training.wait().stdout
        assert arrived() == curve(only_run()) and len(arrived()) == 30

        slow = {"MLFLOW_TRACKING_URI": f"http://ann:{PASSWORD}@127.0.0.1:{gateway}"}
        trained = lightning("fit", *SMOKE, "--name=slow", env=slow)
        synced = lightning("sync", only_run("slow"), env=slow)
        client, (_, tracked) = mlflow_runs(uri)
        assert mlflow_curve(client, tracked) == curve(only_run("slow"))
        assert tracked.info.status == "FINISHED"
        files = client.list_artifacts(tracked.info.run_id)
    assert [file.path for file in files] == ["config.yaml", "recipe"]
    assert_no_password(trained, synced)


@pytest.mark.slow
def test_a_server_that_fails_every_request_at_first_stops_no_command(store):
    failed, errors = set(), cycle([504, 429, 503, 500, 502])

    def error_for(method, path, body):
        if (request := (method, path, body)) in failed:
            return failed.remove(request)
        failed.add(request)
        return 504 if path.endswith(("runs/create", "runs/outputs")) else next(errors)

    start = ["fit", *SMOKE, "--upload_checkpoints=true", "--ckpt_path=last"]
    with mlflow_server() as server, Gateway(server.port) as gateway:
        gateway.error_for = error_for
        os.environ["MLFLOW_TRACKING_URI"] = gateway.uri
        assert "MLflow: http" in lightning(*start, callback("Signal", step=4), code=143).stdout
        shutil.rmtree("runs")
        resumed = lightning(*start)
        assert "from step 4" in resumed.stderr and "MLflow: http" in resumed.stdout
        exported = lightning("export", "--ckpt_path=last", "--out=model", "--register=smoke")
        assert "models:/smoke/" in exported.stdout
    client, (tracked,) = mlflow_runs()
    assert mlflow_curve(client, tracked) == curve(only_run())


@pytest.mark.slow
def test_a_server_that_never_answers_does_not_hold_up_the_exit():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        environment["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "3600"
        assert "lightning sync" in lightning("fit", *SMOKE, env=environment).stdout
    assert info(only_run())["status"] == "FINISHED"


@pytest.mark.slow
def test_eight_runs_at_once_on_a_fresh_store_and_a_cold_cache():
    for command in [Command("fit", *SMOKE) for _ in range(8)]:
        assert "mlflow ui" in command.wait().stdout, command.stderr
    client, tracked = mlflow_runs()
    assert [run.info.status for run in tracked] == ["FINISHED"] * 8
    assert [run.data.tags.get("lilm.notes") for run in tracked] == [None] * 8
    assert all(mlflow_curve(client, run) == curve(runs()[0]) for run in tracked)


def test_a_users_own_logger_gets_the_same_points():
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "csv"}}
    nowhere = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}"}
    fit(f"--trainer.logger={json.dumps(logger)}", env=nowhere)
    assert repr(curve(only_run())[30]) in next(Path("csv").rglob("metrics.csv")).read_text()


def test_the_scores_of_a_run_that_stayed_out_of_mlflow_stay_out_unless_asked(store):
    fit("--trainer.max_steps=1")
    for weights in ("--ckpt_path=smoke", "--model.init_from=smoke"):
        assert "MLflow" not in lightning("validate", *SMOKE, weights).stdout
    assert mlflow_runs()[1] == []
    lightning("validate", "--ckpt_path=smoke", "--trainer.logger=true")
    assert [run.info.run_name for run in mlflow_runs()[1]] == ["smoke-validate"]


def test_a_job_leaves_sqlite_alone_and_its_advice_sends_the_run_to_its_experiment(store):
    job = {"SLURM_JOB_ID": "7", "MLFLOW_EXPERIMENT_NAME": "of-the-job"}
    before = Path("mlflow.db").read_bytes()
    trained = lightning("fit", *SMOKE, "--trainer.max_steps=2", env=job)
    assert Path("mlflow.db").read_bytes() == before
    lightning(*trained.stdout.rpartition("with: lightning ")[2].split())
    client = mlflow_runs()[0]
    (tracked,) = client.search_runs([client.get_experiment_by_name("of-the-job").experiment_id])
    assert mlflow_curve(client, tracked) == curve(only_run())
    assert "No run waits" in lightning("sync").stdout


def test_a_study_sends_the_runs_of_its_jobs_and_sync_sends_any_that_wait(command, store):
    def run_in_a_job(root, **facts):
        run = RunFolder.create(root, RunInfo("x", tags=RunFacts(**facts).to_tags()), {})
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_JOB_ID", "7")
            BackgroundSync(run)
        return run

    study = RunFolder.create(Path("studies"), RunInfo("s", tags={"command": "sweep"}), {})
    child = run_in_a_job(Path("studies/s/version"), study_run=study.info().id)
    other = run_in_a_job(Path("runs"))
    RunFolder.create(Path("runs"), RunInfo("trained-without-mlflow"), {})
    child.update("FINISHED")
    assert BackgroundSync(study).finish().startswith("MLflow: ")
    parent, tracked = mlflow_runs()[1]
    assert tracked.data.tags["mlflow.parentRunId"] == parent.info.run_id
    for status in ("RUNNING", "FINISHED"):
        other.update(status)
        assert command("sync").out.count("mlflow ui") == 1
        assert [run.info.status for run in mlflow_runs()[1][1:]] == ["FINISHED", status]
    assert "No run waits" in command("sync").out
