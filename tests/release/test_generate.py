import shutil

import pytest

from lilm_lightning.release import Sampling, TrainedModel, generate, stream
from tests.records import checkpoints, mlflow_runs
from tests.release.models import DOCUMENT, untrained

GREEDY = Sampling(temperature=0)


def test_only_the_continuation_is_printed_and_it_stops_at_end_of_text(run, command):
    greedy = ["generate", "--ckpt_path", run, "--temperature=0"]
    assert command(*greedy, "--prompt", DOCUMENT[:3]) == (DOCUMENT[3:], "")
    assert command(*greedy) == (DOCUMENT, "")


def test_the_stream_never_splits_a_character(run):
    trained = TrainedModel.load(run)
    assert list(stream(trained, "", sampling=GREEDY)) == list(DOCUMENT)
    assert "".join(stream(trained, "", 3, GREEDY)) == "na"


def test_a_batch_of_unequal_prompts(run):
    cuts = [0, 1, 9, len(DOCUMENT)]
    texts = generate(TrainedModel.load(run), [DOCUMENT[:cut] for cut in cuts], sampling=GREEDY)
    assert texts == [DOCUMENT[cut:] for cut in cuts]


def test_a_seed_repeats_the_text(run, command):
    hot = ["generate", "--ckpt_path", run, "--temperature=3", "--top_k=20", "--top_p=0.95"]
    first, again, other = (command(*hot, "--seed", seed).out for seed in (1, 1, 2))
    assert first == again != other


def test_the_whole_of_max_seq_len_can_be_used():
    trained = untrained()
    assert generate(trained, ["x" * 20], 12, GREEDY) == generate(trained, ["x" * 20], None, GREEDY)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt=abcd", "--max_new_tokens=61"], "leave room for 60 new ones"),
        (["--prompt", "x" * 64], "max_seq_len is 64"),
        (["--prompt", "\udcff"], "not valid UTF-8"),
        (["--max_new_tokens=0"], "at least 1"),
        (["--top_p=2"], "--top_p is 2.0"),
        (["--device=meta"], "Cannot use the device 'meta'"),
        (["--average=3"], "keep_checkpoints: 3"),
        (["--device=gpu"], "Cannot use the device 'gpu'"),
        (["--ckpt_path=nowhere"], "no checkpoint or run folder at nowhere"),
        (["--ckpt_path=last", "--name=other"], "no run in runs/other"),
        (["--ckpt_path", "0" * 32], "no MLflow store"),
    ],
)
def test_a_bad_request_is_explained(run, command, flags, message):
    out, err = command("generate", "--ckpt_path", run, *flags, code=1)
    assert message in err
    assert out == ""


def test_every_way_to_name_a_model(run, store, command):
    command("sync", run)
    run_id = mlflow_runs()[1][0].info.run_id
    copy = shutil.copy(checkpoints(run)[-1], "copied.ckpt")
    for arguments in ([run], [run.parent], [copy], ["last"], ["last", "smoke"], [run_id]):
        trained = TrainedModel.load(*arguments)
        assert (trained.checkpoint.step, trained.run().path.resolve()) == (60, run.resolve())
    assert TrainedModel.load(checkpoints(run)[0]).checkpoint.step == 30

    assert "not found" in command("generate", "--ckpt_path", "0" * 32, code=1).err
    shutil.rmtree(run)
    assert "which is not here" in command("generate", "--ckpt_path", run_id, code=1).err
    assert command("generate", "--ckpt_path", copy, "--temperature=0").out == DOCUMENT
