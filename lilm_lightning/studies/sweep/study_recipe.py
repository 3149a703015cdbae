"""What a study keeps of its files: enough to run it again from the copies."""

from pathlib import Path

from lilm_lightning.config.arguments import CommandLine
from lilm_lightning.config.layers import as_list
from lilm_lightning.runs.recipe import Recipe, config_name, named_layers
from lilm_lightning.studies.sweep.study import Settings, Study
from lilm_lightning.studies.sweep.study_file import without_secrets


def study_recipe(
    study: Study, path: Path, content: Settings, line: CommandLine, code: dict[str, bytes]
) -> Recipe:
    """Gather the base files, the study's own `content`, the overlays and every variant's code."""
    names = [Path(name).name for name in as_list(content.get("base"))]
    # The copy lies beside those of its bases, and under another file name.
    own = without_secrets(content) | {"name": study.name}
    if names:
        own["base"] = [config_name(number, name) for number, name in enumerate(names, 1)]
    layers = [*zip(names, study.layers, strict=False), (path.name, own), *named_layers(line)]
    return Recipe.of(layers, code)
