import math

from longcarry.configs.schema import OptimizerConfig


def learning_rate(optimizer: OptimizerConfig, step: int, steps: int) -> float:
    """The rate for `step`, counted from 1: a linear warm-up, then a cosine, or a plateau and a linear decay."""
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    if optimizer.schedule == "cosine":
        left = (1 + math.cos(math.pi * (step - optimizer.warmup_steps) / (steps - optimizer.warmup_steps))) / 2
    else:
        decay_steps = min(round(optimizer.decay_share * steps), steps - optimizer.warmup_steps)
        left = min(1.0, (steps - step) / decay_steps) if decay_steps else 1.0
    return optimizer.lr * (optimizer.final_lr_share + (1 - optimizer.final_lr_share) * left)
