"""Where an experiment runs, and what those devices have to offer."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lilm_lightning import hardware
from lilm_lightning.errors import UserError
from lilm_lightning.training.trainer import device_type

_USUAL_GPU = "H100"
_PCIE_4, _PCIE_3 = 256, 128


class _DataSheet(NamedTuple):
    memory_gb: float
    #: One way, to another GPU of the same machine.
    link_gbps: float
    float32_tflops: float


# NVIDIA's figures. The first pattern that matches counts.
_GPUS = {
    r"H100 PCIe": _DataSheet(80, 2 * _PCIE_4, 51),
    r"H100 NVL": _DataSheet(94, 2 * _PCIE_4, 60),
    r"H200 NVL": _DataSheet(141, 2 * _PCIE_4, 60),
    r"GH200": _DataSheet(96, 3600, 67),
    r"H100": _DataSheet(80, 3600, 67),
    r"H200": _DataSheet(141, 3600, 67),
    r"B200": _DataSheet(180, 7200, 75),
    r"A100.*PCIe": _DataSheet(80, _PCIE_4, 19.5),
    r"A100": _DataSheet(80, 2400, 19.5),
    r"L40S": _DataSheet(48, _PCIE_4, 91.6),
    r"L4": _DataSheet(24, _PCIE_4, 30.3),
    r"RTX 4090": _DataSheet(24, _PCIE_4, 82.6),
    r"V100": _DataSheet(16, 1200, 15.7),
    r"T4": _DataSheet(16, _PCIE_3, 8.1),
}


@dataclass(frozen=True)
class Assumptions:
    """What the user says of the machines. None leaves it to the GPU's data sheet."""

    gpu: str | None = None
    tflops: float | None = None
    mfu: float = 0.4
    memory_gb: float | None = None
    network_gbps: float = 100
    link_gbps: float | None = None


@dataclass(frozen=True)
class Layout:
    accelerator: str
    strategy: str
    devices: int
    nodes: int
    precision: str
    reshard_after_forward: bool | None = None

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @property
    def shards(self) -> int:
        return {"fsdp": self.world_size, "fsdp_hybrid": self.devices}.get(self.strategy, 1)


@dataclass(frozen=True)
class Speed:
    """What the time and the room are worked out from."""

    device: str
    peak_flops: float
    mfu: float
    #: None where no device was named and none is here.
    memory_bytes: float | None
    network_gbps: float
    link_gbps: float


def stated_devices(devices: Any) -> int | None:
    """The count that `trainer.devices` gives, or None if it takes whatever is there."""
    if isinstance(devices, list):
        return len(devices)
    if "," in str(devices):
        return len([index for index in devices.split(",") if index.strip()])
    return int(devices) if str(devices).isdigit() else None


def layout_of(trainer: dict[str, Any], assumed: Assumptions) -> Layout:
    """The layout that `trainer`, a section of the settings, comes to on the assumed machines."""
    accelerator, nodes, wants_gpu = trainer["accelerator"], trainer["num_nodes"], bool(assumed.gpu)
    if wants_gpu and accelerator == "cpu":
        raise UserError("--gpu contradicts trainer.accelerator: cpu.\nDrop one.")
    kind = "cuda" if wants_gpu or accelerator == "gpu" else device_type(accelerator)
    is_here = kind != "cuda" or (torch.cuda.is_available() and not wants_gpu)
    devices = stated_devices(trainer["devices"])
    if devices is None and kind == "cuda" and is_here:
        devices = torch.cuda.device_count()
    if devices is None and (nodes > 1 or trainer["strategy"] != "auto"):
        raise UserError(
            f"trainer.devices is {trainer['devices']}, which depends on the machine.\n"
            "Give the devices of one node, as in --trainer.devices 8."
        )
    strategy, reshards = trainer["strategy"], None
    if not isinstance(strategy, str):
        arguments = strategy.get("init_args", {})
        is_hybrid, reshards = arguments.get("hybrid"), arguments.get("reshard_after_forward")
        is_sharded = "FSDP" in strategy["class_path"]
        strategy = ("fsdp_hybrid" if is_hybrid else "fsdp") if is_sharded else "ddp"
    if strategy == "auto":
        strategy = "ddp" if (devices or 1) * nodes > 1 else "single"
    precision = trainer["precision"]
    if precision is None:
        precision = hardware.default_precision(kind) if is_here else "bf16-mixed"
    aliases = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
    precision = aliases.get(str(precision), str(precision))
    return Layout(kind, strategy, devices or 1, nodes, precision, reshards)


def speed_of(layout: Layout, assumed: Assumptions) -> Speed:
    """Describe the named GPU, or else the one that is here if it is known, or else an H100."""
    name, memory, is_gpu = assumed.gpu, assumed.memory_gb, layout.accelerator == "cuda"
    if not name and is_gpu and torch.cuda.is_available():
        here = hardware.device_name(torch.device("cuda"))
        if assumed.tflops or hardware.peak_flops(here, "16"):
            name, memory = here, memory or torch.cuda.get_device_properties(0).total_memory / 1e9
    model = (name or _USUAL_GPU).upper().replace("PCIE", "PCIe")
    if stated := re.search(r"[ -]?(\d+) ?GB\b", model):
        model, memory = model.replace(stated[0], ""), memory or int(stated[1])
    sheet = next((facts for gpu, facts in _GPUS.items() if re.search(rf"\b{gpu}\b", model)), None)
    if name and sheet:
        memory = memory or sheet.memory_gb
    if assumed.tflops:
        name, peak = name or "device", assumed.tflops * 1e12
    else:
        name, peak = name or _USUAL_GPU, hardware.peak_flops(model, "16") or 0
        if not (peak and sheet) or (is_gpu and "64" in layout.precision):
            raise UserError(f"The peak of {name} in {layout.precision} is unknown.\nGive --tflops.")
        if is_gpu and "32" in layout.precision:
            peak = sheet.float32_tflops * 1e12
    link = assumed.link_gbps or (sheet.link_gbps if sheet else _PCIE_4)
    return Speed(name, peak, assumed.mfu, memory and memory * 1e9, assumed.network_gbps, link)
