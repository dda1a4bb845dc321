"""What each rank finds out about its own node."""

import platform
from importlib.metadata import version

import torch

from longcarry.configs.schema import Config
from longcarry.kernels.checks import verdicts
from longcarry.launch.diagnosis import folder, rates
from longcarry.launch.diagnosis.table import Findings
from longcarry.launch.runtime.environment import node_name
from longcarry.launch.runtime.gpus import driver_version
from longcarry.launch.runtime.kernel_choice import back_end_of, installed_back_end, kernels_named
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks

PACKAGES = ("longcarry", "triton", "deepspeed")


def examine(config: Config, ranks: Ranks) -> Findings:
    """Run every test and measurement. All ranks must call it together."""
    nodes: dict[str, list[int]] = {}
    for rank, node in enumerate(ranks.gather(node_name())):
        nodes.setdefault(node, []).append(rank)
    members = list(nodes.values())
    checks = _kernel_checks(config, ranks)
    # A CPU without bf16 arithmetic would take minutes over a product in it.
    dtype = DTYPES[config.train.precision] if ranks.device.type == "cuda" else torch.float32
    ranks.wait()  # so that each rate is measured while the node's other ranks work too
    speeds = {
        f"matrix rate in {str(dtype).removeprefix('torch.')}, GFLOP/s": rates.matrix_rate(dtype, ranks.device),
        "all-reduce within the node, GB/s": rates.within_nodes(members, ranks),
        "all-reduce with a neighbour, GB/s": rates.between_nodes(members, ranks),
        "all-reduce over the job, GB/s": rates.over_all(members, ranks),
    }
    fault, rate = folder.probe(config.run_folder, ranks)
    checks["run folder is shared"] = fault
    speeds["run folder writes, GB/s"] = rate
    measured = {name: speed for name, speed in speeds.items() if speed is not None}
    return Findings(ranks.rank, node_name(), _facts(ranks.device), checks, measured)


def _facts(device: torch.device) -> dict[str, str]:
    facts = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    facts |= {name: version(name) for name in PACKAGES}
    facts["driver"] = driver_version() or "none"
    facts["device"] = "CPU"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts["device"] = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts


def _kernel_checks(config: Config, ranks: Ranks) -> dict[str, str | None]:
    device = ranks.device
    name = installed_back_end(back_end_of(config, device), ranks, required=config.train.kernels is not None)
    kernels = kernels_named(name)
    found = verdicts(kernels, config.model, DTYPES[config.train.precision], device, config.data.chunk, config.train.fp8)
    return {f"{name.capitalize()} {operation}": fault for operation, fault in found.items()}
