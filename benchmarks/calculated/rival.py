"""The rival's side, with FlexAttention and AdamW, at the recipe's micro-batch."""

import deepspeed
import torch

from benchmarks.calculated.bill import Price
from benchmarks.calculated.workload import micro_batch, price_step
from benchmarks.rival import softmax
from benchmarks.rival.compilers import allow_recompiling
from benchmarks.rival.fp8 import use_fp8
from benchmarks.rival.model import Rival
from benchmarks.rival.qwen2 import adamw
from longcarry.configs.schema import Config
from longcarry.launch.engine.settings import deepspeed_config
from longcarry.launch.runtime.ranks import Ranks


def training(config: Config, ranks: Ranks) -> Price:
    allow_recompiling()
    model = Rival(config.model, lambda _, shape: torch.empty(tuple(shape)), ranks.device.type)
    if config.train.fp8:
        use_fp8(model)
    optimizer = adamw(model, config.optimizer, config.optimizer.lr)
    settings = deepspeed_config(config, config.train.first_micro_batch)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    micro = micro_batch(config)

    def one_pass() -> None:
        loss = engine(micro, softmax.FLEX) / config.data.tokens_per_step
        engine.backward(loss, scale_wrt_gas=False)

    one_pass()
    engine.step()
    price = price_step(config, one_pass, engine.step)
    price.optimizer = "adamw"
    return price
