"""The README's commands and the manual's Python, at smoke size."""

import inspect
import re
import shlex
import shutil
import subprocess
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from lilm_lightning.config.settings import FIELDS
from tests.processes import EXPERIMENTS, REPOSITORY, SMOKE, lightning
from tests.records import curve, info, only_run

PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def commands_of(page, program):
    lines = "".join(examples(page, "bash")).replace("\\\n", " ").splitlines()
    own = [line.partition(" |")[0] for line in lines if line.startswith(f"{program} ")]
    return [shlex.split(line, comments=True)[1:] for line in own]


def readme_commands(program):
    return commands_of("README.md", program)


@pytest.fixture
def own_text():
    Path("my-text").mkdir()
    for number in range(50):
        Path("my-text", f"{number}.txt").write_text(f"The square of {number} is {number**2}. " * 9)


def test_the_readmes_commands(own_text, store):
    lightning("init")
    for name in ("quickstart", "lilm1-200m"):
        shutil.copy(EXPERIMENTS / "smoke.yaml", f"experiments/{name}.yaml")
    chat = yaml.safe_load(Path("experiments/chat.yaml").read_text())
    chat["stages"]["pretrain"]["steps"], chat["stages"]["chat"]["steps"] = 22, 8
    chat["trainer"], chat["data"]["tokenizer"] = {"precision": "32-true"}, "bytes"
    Path("experiments/chat.yaml").write_text(yaml.safe_dump(chat, sort_keys=False))
    Path("other.txt").write_text("Some other text.\n")
    # A local task stands in for the one on the Hub.
    source = {"dataset_path": "text", "dataset_kwargs": {"data_files": {"test": "other.txt"}}}
    task = {"task": "lambada_openai", "test_split": "test", "output_type": "loglikelihood_rolling"}
    Path("tasks").mkdir()
    Path("tasks/t.yaml").write_text(
        yaml.safe_dump(source | task | {"doc_to_text": "", "doc_to_target": "text"})
    )
    Path("short.yaml").write_text("trainer: {max_steps: 4, logger: false}")
    smaller = {"evaluate": ["--include_path=tasks"], "sweep": ["--config=short.yaml"]}
    home = {"HF_HOME": str(Path("huggingface").resolve()), "HF_HUB_OFFLINE": "1"}
    printed = {
        words[0]: lightning(*words, *smaller.get(words[0], []), env=home).stdout
        for words in readme_commands("lightning")
    }
    assert curve(only_run("mine"), "eval/lambada_openai-limit100/bits_per_byte")
    assert curve(only_run("mine-test"), "test/tokens") == {30: 17}
    assert info(only_run("lilm1-200m"))["status"] == "FINISHED"
    assert Path("my-model/model.safetensors").is_file() and Path("mine.gguf").is_file()
    assert curve(only_run("mine"), "val/answer_loss")
    assert printed["inspect"].startswith("Step 7: 6 rows")
    assert printed["generate"] and "Parameters" in printed["plan"]
    assert re.search(r"^narrow +3 .* baseline\nwide +3 ", printed["compare"], re.MULTILINE)


@pytest.mark.slow
def test_the_tutorial(own_text, store):
    first, question = examples("docs/tutorial.md", "yaml")
    Path("first.yaml").write_text(first.replace("max_steps: 200", "max_steps: 4"))
    Path("question.yaml").write_text(question)
    commands = commands_of("docs/tutorial.md", "lightning")
    printed = {words[0]: lightning(*words).stdout for words in commands}
    prepared, trained, _, compared = examples("docs/tutorial.md", "text")

    def first_words(text):
        return [line.split()[0] for line in text.splitlines() if line]

    assert first_words(printed["prepare"]) == first_words(prepared)
    assert first_words(printed["fit"]) == first_words(trained)
    assert first_words(printed["compare"]) == first_words(compared)[:-1]
    assert re.search(r"^adamw +3 .* baseline\nmuon +3 ", printed["sweep"], re.MULTILINE)


def dotted_keys(settings, prefix=""):
    for name, value in settings.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from dotted_keys(value, f"{prefix}{name}.")


@pytest.fixture(scope="module")
def settings():
    return set(dotted_keys(yaml.safe_load(lightning("test", "--print_config").stdout)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_names_real_flags_and_shipped_files(page, settings):
    # What stands below a source, a class or a stage is the user's to name.
    known = {
        *settings,
        *FIELDS,
        "config",
        "print_config",
        "help",
        "trainer.help",
        "model.config.help",
    }
    open_ended = (
        "model.lora.",
        "stages.",
        "data.train.",
        "model.optimizer.",
        "model.schedule.",
        "tags",
    )
    open_ended += ("model.objective.", "model.config.feed_forward.")
    for name, *words in commands_of(page, "lightning"):
        parameters = inspect.signature(
            import_module(f"lilm_lightning.cli.{name}").command
        ).parameters
        for word in words:
            if word.startswith("experiments/"):
                assert (REPOSITORY / word).exists()
            if (
                word.startswith("--")
                and (flag := word[2:].partition("=")[0].rstrip("+")) not in parameters
            ):
                assert "settings" in parameters and (flag in known or flag.startswith(open_ended))


def test_the_readmes_make_targets_exist():
    for words in readme_commands("make"):
        planned = subprocess.check_output(["make", "--dry-run", "-C", REPOSITORY, *words])
        assert re.search(rb"bin/(lightning fit|pytest)", planned)


def test_the_notebook_example(own_text):
    names = {}
    exec(*examples("docs/configuration.md", "python"), names)
    assert names["trainer"].callback_metrics["val/perplexity"] < 257


def test_the_examples_of_using_a_model(command, capfd):
    lightning("fit", *SMOKE, "--name=quickstart", "--trainer.logger=false")
    command("export", "--ckpt_path=last", "--out=my-model")
    chats = [f"--data.train={EXPERIMENTS}/chats/toy.jsonl", "--trainer.logger=false"]
    longer = ["--data.seq_len=256", "--model.config.max_seq_len=256", "--data.batch_size=1"]
    command("fit", *SMOKE, "--name=chat", *chats, *longer, "--trainer.max_steps=2")
    for example in examples("docs/using-a-model.md", "python"):
        exec(example, {})
    assert "generated_text" in capfd.readouterr().out


def test_the_first_mixer():
    Path("mine.py").write_text(examples("docs/mixers.md", "python")[0])
    lightning("init")
    train, generate, *_ = commands_of("docs/mixers.md", "lightning")
    lightning(*train, "--trainer.max_steps=2", "--trainer.logger=false")
    assert "RunningMean" in (only_run() / "config.yaml").read_text()
    lightning(*generate, "--max_new_tokens=2")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_page_on_teaching(store):
    lightning("init")
    page, small = "docs/teaching.md", ["--trainer.logger=false", "--trainer.precision=32-true"]
    pairs, sums = examples(page, "json")
    more = (pairs.replace("sky", f"sky {number}") for number in range(40))
    Path("pairs.jsonl").write_text("".join(more))
    Path("sums.jsonl").write_text("".join(sums.replace("2", str(number)) for number in range(200)))
    Path("mine.py").write_text(examples(page, "python")[0])
    longer = ["--model.config.max_seq_len=1024", "--data.chat_template=chatml"]
    lightning("fit", *SMOKE, *small, *longer, "--name=tuned", "--trainer.max_steps=2")
    for words in commands_of(page, "lightning"):
        lightning(*[word.replace("100", "2") for word in words], *small)
    assert curve(only_run("student"), "train/teacher_flops")
    assert curve(only_run("preferred"), "val/pair_accuracy")
    assert curve(only_run("rewarded"), "val/failed_rewards") == {2: 0}
