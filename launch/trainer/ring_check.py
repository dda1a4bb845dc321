"""Before a run under context parallelism, compare a reduced model on the real ring with the same model uncut."""

import torch
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.loader.split import split_of
from longcarry.kernels.checks import relative_error
from longcarry.launch.engine.rings import join_ring
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.audit import TOLERANCE, logits_in_chunks, randomise_weights, reduced
from longcarry.model.decoder import Decoder
from longcarry.model.injector_checks import require_splittable
from longcarry.model.state import State

ROUNDS = 2
LENGTH = 11  # of a piece; the reduced model's window is longer


def check_ring(config: Config, ranks: Ranks) -> None:
    """Finds a memory that relays its state wrongly, and a collective that does. All ranks must call it together."""
    ring = join_ring(config, ranks)
    if ring is None:
        return
    require_splittable(config.model)
    ring = ring._replace(detaches=False)
    place = split_of(config, ranks.rank, ranks.size).place
    model = randomise_weights(Decoder(reduced(config.model))).to(ranks.device, torch.float64)
    tokens, starts = (rows.to(ranks.device) for rows in _rows(model.config.vocab_size, ROUNDS * ring.size * LENGTH))
    uncut = logits_in_chunks(model, tokens, starts)

    own = slice(place, None, ring.size)
    state = State.zeros(model.config, len(tokens), torch.float64, ranks.device)
    pieces = []
    for own_tokens, own_starts in zip(tokens.split(LENGTH, 1)[own], starts.split(LENGTH, 1)[own], strict=True):
        output = model(own_tokens, own_starts, state, ring=ring)
        pieces.append(output.logits)
        state = output.state
    logits = torch.cat(pieces, 1)

    gradient = ranks.all_reduce_sum(_gradient(model, logits)) * ring.size / ranks.size
    errors = [
        relative_error(logits, torch.cat(uncut.split(LENGTH, 1)[own], 1)),
        relative_error(gradient, _gradient(model, uncut)),
    ]
    worst = max(ranks.gather(max(errors)))
    if worst > TOLERANCE:
        suspects = f"the memory {' or '.join(config.model.memories)}" if config.model.memories else "the network"
        raise UserError(
            f"across a ring of {ring.size} ranks, the model differs from itself uncut by {worst:.0e}, so the run would "
            f"learn from wrong gradients. Look at how {suspects} relays the state, or use train.context_parallel=1"
        )
    ranks.say(f"context parallelism: rings of {ring.size} ranks, checked against one uncut pass")


def _rows(vocab_size: int, length: int) -> tuple[Tensor, Tensor]:
    """The tokens and starts of one long document, of some that span a few pieces, and of some that fill two each."""
    tokens = torch.randint(vocab_size, (3, length), generator=torch.Generator().manual_seed(0))
    document_lengths = torch.tensor([[length], [3 * LENGTH - 1], [2 * LENGTH]])
    return tokens, torch.arange(length) % document_lengths == 0


def _gradient(model: Decoder, logits: Tensor) -> Tensor:
    """The embedding's, which has come through every memory."""
    (gradient,) = torch.autograd.grad(logits.square().sum(), model.embed_tokens.weight)
    return gradient
