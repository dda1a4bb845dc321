"""Tokens one at a time, from carried state."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longcarry.model.decoder import Decoder, Output
from longcarry.model.state import State

PROMPT_CHUNK = 1024


class Sampling(NamedTuple):
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    vocab_size: int | None = None  # the tokenizer's, since an embedding may have rows that are no token

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Tokens [B, 1] from logits [B, V]."""
        logits = logits[:, : self.vocab_size].float()
        logits = logits.nan_to_num()  # so that a run which writes samples goes on after a NaN
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        candidates = min(self.top_k or logits.shape[1], logits.shape[1])
        best, tokens = logits.topk(candidates)
        probabilities = ((best - best[:, :1]) / self.temperature).softmax(-1)
        likelier = probabilities.cumsum(-1) - probabilities
        probabilities = probabilities.masked_fill(likelier > self.top_p, 0)
        return tokens.gather(1, probabilities.multinomial(1, generator=generator))


def advance(forward: Callable[..., Output], tokens: Tensor, starts: Tensor, state: State) -> State:
    """The state after tokens whose logits nobody needs, in memory that does not grow with their number."""
    for begin in range(0, tokens.shape[1], PROMPT_CHUNK):
        chunk = slice(begin, begin + PROMPT_CHUNK)
        state = forward(tokens[:, chunk], starts[:, chunk], state, predict=None).state
    return state


@torch.no_grad()
def stream(forward: Callable[..., Output], prompt: Tensor, state: State, sampling: Sampling) -> Iterator[Tensor]:
    """The tokens [B] that follow `prompt` [B, T], which starts a document. It never ends, not even at an EOS.

    `forward` is called as `Decoder.forward` is: once for each token, after a number of calls that depends on T alone.
    """
    generator = torch.Generator(prompt.device).manual_seed(sampling.seed)
    starts = torch.zeros_like(prompt, dtype=torch.bool)
    starts[:, 0] = True
    state = advance(forward, prompt[:, :-1], starts[:, :-1], state)
    tokens = prompt[:, -1:]
    starts = starts[:, -1:]
    while True:
        logits, _, state, _ = forward(tokens, starts, state)
        assert logits is not None
        tokens = sampling.choose(logits[:, -1], generator)
        starts = torch.zeros_like(starts)
        yield tokens[:, 0]


def lay_out_for_decoding(decoder: Decoder) -> Decoder:
    """Store each tall matrix column by column. A CPU's product with one vector is fastest along the longer side."""
    for weight in (*decoder.layers.parameters(), decoder.lm_head.weight):
        is_tall = weight.ndim == 2 and weight.shape[0] > weight.shape[1]
        if is_tall and weight.is_cpu and weight.dtype == torch.float32:
            weight.data = weight.data.T.contiguous().T
    return decoder.eval()
