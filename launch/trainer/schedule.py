import math

from longcarry.configs.schema import Config, OptimizerConfig


def learning_rates(config: Config, step: int) -> dict[str, float]:
    """By group. The backbone's schedule begins when it thaws."""
    optimizer, frozen, steps = config.optimizer, config.train.frozen_steps, config.train.steps
    own = {"lr": optimizer.backbone_lr, "warmup_steps": optimizer.backbone_warmup_steps}
    backbone = optimizer.model_copy(update={key: value for key, value in own.items() if value is not None})
    return {
        "backbone": learning_rate(backbone, step - frozen, steps - frozen) if step > frozen else 0.0,
        "memory": learning_rate(optimizer, step, steps),
    }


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
