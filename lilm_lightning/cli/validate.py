from lilm_lightning.experiment.launch import evaluate


def run(arguments: list[str]) -> int:
    return evaluate("validate", arguments)
