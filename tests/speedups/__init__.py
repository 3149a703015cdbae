import json


def speedups(*names):
    """The flag that turns these changes on."""
    spec = {"class_path": "lilm_lightning.speedups.Speedups"}
    return f"--trainer.callbacks+={json.dumps(spec | {'init_args': dict.fromkeys(names, True)})}"
