from lilm_lightning.experiment.launch import fit


def run(arguments: list[str]) -> int:
    return fit(arguments)
