from lilm_lightning.config.launch import fit


def run(arguments: list[str]) -> int:
    return fit(arguments)
