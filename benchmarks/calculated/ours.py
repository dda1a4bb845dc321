"""longcarry's side: its own engine, passes, scorer and generator, as its commands set them up."""

from typing import Any

import torch

from benchmarks.calculated.bill import Price
from benchmarks.calculated.meter import host_seconds
from benchmarks.calculated.workload import DOCUMENT, attended_keys, micro_batch, price_passes, price_step
from longcarry.configs.schema import Config
from longcarry.launch.engine.engine import Engine
from longcarry.launch.runtime.kernel_choice import choose_execution
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.trainer.cuda_graph import fastest_passes
from longcarry.launch.trainer.dry_step import dry_step
from longcarry.launch.trainer.passes import GroupPasses, take_passes
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder, Output
from longcarry.model.decoding import DecodingCache
from longcarry.model.generation import Sampling, stream
from longcarry.model.head import scores_by_token
from longcarry.model.replay import ReplayedDecoder
from longcarry.model.state import State
from longcarry.model.weights import assemble
from tests.cuda.stand_ins import around

ADDED_TOKENS = 256  # the default of `longcarry generate`


def training(config: Config, ranks: Ranks, frozen: bool = False) -> Price:
    """Under `exact` a step's passes differ, so all chunks of one group of lanes are priced, and the mean is taken."""
    engine = Engine(config, choose_execution(config, ranks), config.train.first_micro_batch, ranks, frozen)
    dry_step(engine)
    count = config.data.chunks_per_step if config.train.carry == "exact" else 1
    chunks = [micro_batch(config) for _ in range(count)]
    state = engine.zero_state()
    targets = torch.ones((), device=ranks.device)

    def passes(take: GroupPasses = take_passes) -> None:
        take(engine, chunks, state, targets, False)

    def update() -> None:
        engine.step(dict.fromkeys(engine.updates, config.optimizer.lr))

    price = price_step(config, passes, update, count)
    price.optimizer = config.optimizer.name
    fastest = fastest_passes(engine)
    if fastest is not take_passes:
        passes(fastest)  # This records the graph.
        price.replay_seconds = host_seconds(lambda: passes(fastest)) / count
    return price


def frozen_training(config: Config, ranks: Ranks) -> Price:
    return training(config, ranks, frozen=True)


def _decoder(config: Config, ranks: Ranks, execution: Execution | None = None) -> Decoder:
    dtype = DTYPES[config.train.precision]
    return assemble(config.model, lambda _, shape: torch.empty(shape, dtype=dtype, device=ranks.device), execution)


def evaluation(config: Config, ranks: Ranks) -> Price:
    """One pass of `longcarry eval`, which compiles no layers."""
    decoder = _decoder(config, ranks, Execution(choose_execution(config, ranks).kernels))
    micro = micro_batch(config)
    state = State.zeros(config.model, len(micro.tokens), DTYPES[config.train.precision], ranks.device)

    @torch.no_grad()
    def score() -> None:
        tokens, starts, targets = map(ranks.upload, micro)
        decoder(tokens, starts, state, targets, predict=scores_by_token)

    score()
    return price_passes(score, micro.tokens.size, attended_keys(config))


@torch.inference_mode()
def decoding(config: Config, ranks: Ranks) -> Price:
    """One token of `longcarry generate`, after a prompt of one document. Its graph's kernels are priced."""
    decoder = _decoder(config, ranks).eval()
    replayed = ReplayedDecoder(decoder, DOCUMENT + ADDED_TOKENS)
    current = range(0)  # the positions of the tokens that the decoder is reading

    def forward(tokens: torch.Tensor, *inputs: Any, **options: Any) -> Output:
        nonlocal current
        current = range(current.stop, current.stop + tokens.shape[1])
        return replayed(tokens, *inputs, **options)

    @around(DecodingCache, "attend")
    def with_true_positions(attend: Any, cache: DecodingCache, heads: Any, positions: Any, softmax: Any) -> Any:
        """The cache chooses its work by positions that it reads from the device, where they would all be 0."""
        positions.position.tolist = lambda: [list(current)]
        return attend(cache, heads, positions, softmax)

    prompt = torch.zeros(1, DOCUMENT, dtype=torch.int64, device=ranks.device)
    state = State.for_decoding(config.model, 1, DTYPES[config.train.precision], ranks.device)
    tokens = stream(forward, prompt, state, Sampling())
    next(tokens)
    assert replayed.step
    price = price_passes(replayed.step.advance, 1, min(DOCUMENT, config.model.window))
    price.replay_seconds = host_seconds(lambda: next(tokens))
    return price
