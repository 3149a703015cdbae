from lilm_lightning.config.launch import evaluate


def run(arguments: list[str]) -> int:
    return evaluate("validate", arguments)
