"""A run outlives its machine: real trainers, a real MLflow server, and kills in mid-upload."""

import os
import shutil
import signal
from contextlib import ExitStack, chdir
from pathlib import Path

import boto3
import psutil
import pytest
from mlflow import MlflowClient

from tests.end_to_end.servers import Gateway, Server, mlflow_server
from tests.processes import SMOKE, Command, callback, fit, lightning, wait_until
from tests.records import assert_identical, curve, mlflow_curve, mlflow_runs, only_run, saved_steps

pytestmark = pytest.mark.slow

SETTINGS = ["--checkpoint_every=10", "--keep_checkpoints=1", "--trainer.accelerator=cpu"]
UPLOADING = ["fit", *SMOKE, *SETTINGS, "--upload_checkpoints=true", "--ckpt_path=last"]


@pytest.fixture(scope="module", params=["folder", "s3"])
def server(request, tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_database, folder / "mlflow.db")
    with ExitStack() as stack:
        place, env = folder / "artifacts", {}
        if request.param == "s3":
            env = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
            keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
            env |= {name.upper(): value for name, value in keys.items()}
            s3 = stack.enter_context(Server("moto.server", "--host=127.0.0.1", env=env))
            place, env["MLFLOW_S3_ENDPOINT_URL"] = "s3://runs", s3.uri
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
                boto3.client("s3", "us-east-1", endpoint_url=s3.uri, **keys).create_bucket(
                    Bucket="runs"
                )
        destination = f"--artifacts-destination={place}"
        yield stack.enter_context(mlflow_server(destination, folder=folder, env=env))


def machine(name):
    """A working folder of its own. The machine before is gone, and its disk with it."""
    for earlier in Path().glob("machine-*"):
        shutil.rmtree(earlier)
    (disk := Path(f"machine-{name}").resolve()).mkdir()
    os.environ["XDG_STATE_HOME"] = str(disk / "state")
    return chdir(disk)


def tracked(server):
    return mlflow_runs(server.uri)[1][-1]


def uploaded_step(server):
    runs = mlflow_runs(server.uri)[1]
    return runs and runs[-1].data.tags.get("lilm.uploaded_step")


def stored_steps(server):
    files = MlflowClient(server.uri).list_artifacts(tracked(server).info.run_id, "checkpoints")
    return [int(Path(file.path).stem[5:12]) for file in files]


def test_a_run_goes_on_bit_for_bit_whichever_side_dies_in_mid_upload(server):
    fit(*SETTINGS)
    reference = only_run().resolve()
    with Gateway(server.port) as gateway:
        os.environ["MLFLOW_TRACKING_URI"] = gateway.uri
        gateway.stall_at = "step-0000020.ckpt"
        with machine("that-dies"):
            training = Command(*UPLOADING, callback("Pause", step=15), callback("Pause", step=25))
            wait_until(lambda: Path("paused").exists() and uploaded_step(server) == "10")
            Path("paused").unlink()
            wait_until(gateway.stalled.is_set)
            # Neither the training nor its metrics wait for the checkpoint.
            wait_until(lambda: 24 in mlflow_curve(MlflowClient(server.uri), tracked(server)))
            children = psutil.Process(training.pid).children()
            (sender,) = (c for c in children if "mlflow.background" in " ".join(c.cmdline()))
            sender.send_signal(signal.SIGKILL)
            training.kill()
            gateway.cut.set()
        run_id = tracked(server).info.run_id
        assert 10 in stored_steps(server)

        gateway.stall_at = "step-0000030.ckpt"
        gateway.stalled.clear()
        gateway.cut.clear()
        with machine("whose-server-dies"):
            training = Command(*UPLOADING)
            wait_until(gateway.stalled.is_set)
            server.kill()
            gateway.stall_at = None
            gateway.cut.set()
            training.wait()
            assert "from step 10" in training.stderr and "Waiting up to 600" in training.stderr
            assert f"lightning sync {only_run()}" in training.stdout
            assert_identical(only_run(), reference)
            refused = lightning(*UPLOADING, "--name=unknown", code=1)
            assert "Cannot look for a run" in refused.stderr and not Path("runs/unknown").exists()
            server.start()
            assert uploaded_step(server) in ("10", "20")
            lightning("sync", "runs")
            assert stored_steps(server) == saved_steps(only_run())

    os.environ["MLFLOW_TRACKING_URI"] = server.uri
    with machine("that-uses-it"):
        lightning("generate", f"--ckpt_path=runs:/{run_id}", "--prompt=def", "--max_new_tokens=2")
        assert_identical(only_run(), reference)
        assert "already complete" in lightning("fit", f"--ckpt_path=runs:/{run_id}").stdout
    client, (run,) = mlflow_runs(server.uri)
    assert run.info.status == "FINISHED" and mlflow_curve(client, run) == curve(reference)


def test_a_run_that_is_stopped_goes_on_by_its_id_alone(server):
    fit(*SETTINGS)
    reference = only_run().resolve()
    os.environ |= {"MLFLOW_TRACKING_URI": server.uri, "MLFLOW_EXPERIMENT_NAME": "stopped"}
    # As large checkpoints go, where the store can take them in parts.
    os.environ["MLFLOW_MULTIPART_UPLOAD_MINIMUM_FILE_SIZE"] = "1000"
    with machine("first"):
        stopped = lightning(*UPLOADING, callback("Signal", step=17), code=143)
    run_id = stopped.stdout.split("/runs/")[-1][:32]
    del os.environ["MLFLOW_EXPERIMENT_NAME"]
    with machine("second"):
        resumed = lightning("fit", f"--ckpt_path=runs:/{run_id}")
        assert "from step 17" in resumed.stderr and run_id in resumed.stdout
        assert_identical(only_run(), reference)
    client = MlflowClient(server.uri)
    assert mlflow_curve(client, client.get_run(run_id)) == curve(reference)
