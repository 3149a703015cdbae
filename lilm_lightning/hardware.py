"""What the device is, what it can do, and how much of that a run uses."""

import ctypes
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import torch

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first pattern that matches counts.
_PEAK_TERAFLOPS = {
    r"H100 PCIe": 756.0,
    r"H[12]00 NVL": 835.5,
    r"H100|H200|GH200": 989.4,
    r"B200": 2250.0,
    r"A100": 312.0,
    r"L40S": 362.0,
    r"L4": 121.0,
    r"V100-SXM2|V100$": 125.0,
    r"T4": 65.0,
    r"RTX 4090$": 165.2,
}


def default_precision(device_type: str) -> str:
    """bf16 where the hardware does it natively. Emulated, it is far slower than float32."""
    if device_type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if has_bf16 else "32-true"


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It would unmap them, and fault them in again every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(most_mappings, 0)
        mallopt(trim_threshold, -1)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()} ({device.type})"


def hardware_tags(device: torch.device, world_size: int, nodes: int) -> dict[str, str]:
    tags = {
        "device": device_name(device),
        "devices": world_size,
        "nodes": nodes,
        "cpu_cores": os.cpu_count(),
        "system": platform.platform(),
    }
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        tags |= {"cuda": torch.version.cuda, "device_memory_gb": round(memory / 1e9)}
    return {f"hardware.{key}": str(value) for key, value in tags.items()}


def peak_flops(name: str, precision: str) -> float | None:
    """The dense peak of a device, or None where it is unknown."""
    if "16" not in precision or "MIG" in name:
        return None
    for pattern, teraflops in _PEAK_TERAFLOPS.items():
        if re.search(rf"\b(?:{pattern})\b", name):
            return teraflops * 1e12
    return None


def peak_memory_gb(device: torch.device) -> float | None:
    """The most that this process has held: tensors on CUDA, resident memory on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if device.type != "cpu" or sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def host_memory() -> float:
    """Give the bytes of memory of this machine, or of the container that this runs in."""
    if sys.platform == "win32":
        return float("inf")
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError, ValueError):  # A container's limit, or the word `max`.
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes)


def process_memory_limit() -> float:
    """Give the bytes that `ulimit` allows a process, which may be infinite."""
    if sys.platform == "win32":
        return float("inf")
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min((n for n in limits if n != resource.RLIM_INFINITY), default=float("inf"))


def seed_device(device: torch.device, seed: int) -> None:
    """That device's generator alone. `torch.manual_seed` would visit every kind of device."""
    if device.type in ("cpu", "meta"):
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)
