"""How many GPUs a job asks SLURM for. The login node has none to count."""

import os
import re
import shutil
import subprocess
from functools import cached_property
from typing import Any

from lilm_lightning.config.checking import stated_devices
from lilm_lightning.errors import UserError
from lilm_lightning.studies.sweep.local import visible_gpus


class GpuRequest:
    def __init__(self, options: dict[str, Any]) -> None:
        """`options` are submitit's."""
        flags = options | options.get("slurm_additional_parameters", {})
        self._flags = {
            str(key).removeprefix("slurm_").replace("_", "-"): str(value)
            for key, value in flags.items()
        }

    def devices(self, trainer: Any) -> int:
        """On each node. `trainer` is the parsed settings."""
        stated, given = stated_devices(trainer.devices), self._given(trainer.num_nodes)
        if not self._uses_gpus(trainer.accelerator):
            return stated or 1
        if stated and given and stated > given:
            raise UserError(
                f"trainer.devices is {stated}, but --slurm asks for {given} on a node.\n"
                "Make them agree, or leave one out."
            )
        is_distributed = trainer.strategy != "auto"
        return stated or given or (self._on_a_node if is_distributed else 1) or 1

    def options(self, accelerator: Any, devices: int) -> dict[str, int]:
        """What the user's own options leave to be asked for."""
        is_asked = self._given(1) is not None or "gpus-per-task" in self._flags
        return {"gpus_per_node": devices} if self._uses_gpus(accelerator) and not is_asked else {}

    def _uses_gpus(self, accelerator: Any) -> bool:
        if accelerator in (None, "auto"):
            given = self._given(1)
            return (self._on_a_node if given is None else given) != 0
        return str(accelerator) != "cpu"

    def _given(self, nodes: int) -> int | None:
        for flag, spread_over in (("gpus-per-node", 1), ("gpus", nodes)):
            if flag in self._flags:
                return _count(f"gpu:{self._flags[flag]}") // spread_over
        return _count(self._flags.get("gres", "")) or None

    @cached_property
    def _on_a_node(self) -> int | None:
        """The fewest on any GPU node of the partition, 0 if it has none, or None if unknown."""
        if self._flags.get("cluster") == "local":
            return len(visible_gpus())
        if not shutil.which("sinfo"):
            return None
        command = ["sinfo", "--all", "--noheader", "--format=%P %G"]
        answer = subprocess.run(command, capture_output=True, text=True).stdout
        named = self._flags.get("partition") or os.environ.get("SBATCH_PARTITION")
        counts = [
            _count(resources)
            for name, _, resources in (line.strip().partition(" ") for line in answer.splitlines())
            if (name.rstrip("*") in named.split(",") if named else name.endswith("*"))
        ]
        return min(filter(None, counts), default=0) if counts else None


def _count(resources: str) -> int:
    """The GPUs in a list such as `gpu:a100:4(S:0,1),tmp:10G`."""
    entries = [entry.split(":") for entry in re.sub(r"\(.*?\)", "", resources).split(",")]
    return sum(int(e[-1]) if e[-1].isdigit() else 1 for e in entries if e[0] == "gpu")
