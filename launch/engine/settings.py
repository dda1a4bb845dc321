"""The DeepSpeed config, derived from ours."""

from typing import Any

import torch

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config

MAX_BUCKET = 100_000_000


def sums_locally(config: Config) -> bool:
    """Whether DeepSpeed takes its bf16 optimizer, under which ranks exchange nothing until the step's end."""
    train = config.train
    return train.zero_stage == 1 and train.precision == "bf16" and not train.offload_optimizer


def ranks_per_copy(config: Config, ranks: int) -> int | None:
    """How many ranks share each copy of the weights that ZeRO-3 keeps through a step. None if it keeps no copy."""
    train = config.train
    if train.zero_stage < 3:
        return None
    hpz = train.hpz or 1
    if ranks % hpz:
        raise UserError(
            f"train.hpz={hpz} does not divide the number of ranks, which is {ranks}; "
            "use the number of GPUs in a node, or 1 to turn it off"
        )
    if train.keep_weights and ranks > 1:
        return 1
    return hpz if 1 < hpz < ranks else None


def deepspeed_config(config: Config, rows: int) -> dict[str, Any]:
    layer = 16 * config.model.hidden_size**2  # roughly the parameters of one layer
    bucket = min(MAX_BUCKET, 4 * layer)  # allocated at every backward pass, so a small model gets a small one
    partitioning: dict[str, Any] = {
        "stage": config.train.zero_stage,
        "reduce_bucket_size": bucket,
        "overlap_comm": False,
    }
    if config.train.zero_stage == 3:
        partitioning |= {
            "contiguous_gradients": False,  # `Reductions` has its own buckets
            "memory_efficient_linear": False,  # it replaces F.linear with a function that torch 2.11 cannot compile
            "stage3_param_persistence_threshold": 0,  # a block gathers all its parameters in one call anyway
            # With the defaults, a model of up to a billion parameters would be whole by the end of each forward pass.
            "stage3_max_reuse_distance": 0,
            "stage3_max_live_parameters": 4 * layer,
            "stage3_prefetch_bucket_size": layer,
        }
    if config.optimizer.name == "muon":
        partitioning["sub_group_size"] = 2**62  # or ZeRO-3 would cut a large buffer of matrices into several
    if config.train.offload_optimizer:
        partitioning["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        "train_micro_batch_size_per_gpu": rows,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.optimizer.clip or 0.0,
        "bf16": {"enabled": config.train.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU before every micro-batch
        "zero_optimization": partitioning,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the host too, and needs no compiler
    }
