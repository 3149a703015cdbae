"""What a study keeps of its files: enough to run it again from the copies."""

from pathlib import Path

from lilm_lightning.config.arguments import CommandLine
from lilm_lightning.config.layers import as_list
from lilm_lightning.runs.recipe import Recipe, config_name, named_layers
from lilm_lightning.runs.user_code import user_files
from lilm_lightning.studies.sweep import tuning
from lilm_lightning.studies.sweep.pool import Runner
from lilm_lightning.studies.sweep.study import Settings, Study
from lilm_lightning.studies.sweep.study_file import without_secrets
from lilm_lightning.studies.sweep.variants import VariantChecker


def study_recipe(
    study: Study, path: Path, content: Settings, line: CommandLine, runner: Runner
) -> Recipe:
    """Gather the base files, the study's own `content`, the overlays and every variant's code."""
    names = [Path(name).name for name in as_list(content.get("base"))]
    # The copy lies beside those of its bases, and under another file name.
    own = without_secrets(content) | {"name": study.name}
    if names:
        own["base"] = [config_name(number, name) for number, name in enumerate(names, 1)]
    layers = [*zip(names, study.layers, strict=False), (path.name, own), *named_layers(line)]

    checker = VariantChecker(study, runner.admit)
    code: dict[str, bytes] = {}
    for variant in study.variants:
        for choice in tuning.choices_to_check(variant.space, is_search=study.search is not None):
            code |= user_files(checker.parse(variant, choice).settings.as_dict())
    return Recipe.of(layers, code)
