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
        """[B, 1] from [B, V]."""
        logits = logits[:, : self.vocab_size].float().nan_to_num()  # a run that samples goes on after a NaN
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        best, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        p = ((best - best[:, :1]) / self.temperature).softmax(-1)
        p = p.masked_fill(p.cumsum(-1) - p > self.top_p, 0)
        return tokens.gather(1, p.multinomial(1, generator=generator))


def advance(forward: Callable[..., Output], tokens: Tensor, starts: Tensor, state: State) -> State:
    """The state after tokens whose logits nobody needs, in memory that does not grow with their number."""
    for begin in range(0, tokens.shape[1], PROMPT_CHUNK):
        chunk = slice(begin, begin + PROMPT_CHUNK)
        state = forward(tokens[:, chunk], starts[:, chunk], state, None, False).state
    return state


@torch.no_grad()
def stream(forward: Callable[..., Output], prompt: Tensor, state: State, sampling: Sampling) -> Iterator[Tensor]:
    """The tokens [B] that follow `prompt` [B, T], which starts a document. It never ends, not even at an EOS.

    `forward` is called as `Decoder.forward` is: once a token, after a number of calls that depends on T alone.
    """
    generator = torch.Generator(prompt.device).manual_seed(sampling.seed)
    starts = (torch.arange(prompt.shape[1], device=prompt.device) == 0).expand_as(prompt)
    state = advance(forward, prompt[:, :-1], starts[:, :-1], state)
    tokens, starts = prompt[:, -1:], starts[:, -1:]
    while True:
        logits, _, state, _ = forward(tokens, starts, state, None, True)
        assert logits is not None
        tokens, starts = sampling.choose(logits[:, -1], generator), torch.zeros_like(starts)
        yield tokens[:, 0]


def lay_out_for_decoding(decoder: Decoder) -> Decoder:
    """Store each tall matrix column by column. A CPU's product with one vector is fastest along the longer side."""
    for weight in (*decoder.layers.parameters(), decoder.lm_head.weight):
        if weight.is_cpu and weight.dtype == torch.float32 and weight.ndim == 2 and len(weight) > weight.shape[1]:
            weight.data = weight.data.T.contiguous().T
    return decoder.eval()
