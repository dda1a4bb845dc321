"""Text that the model in training writes."""

from itertools import islice, takewhile

import torch

from longcarry.data.tokenizer import Tokenizer
from longcarry.data.tokenizer.exported import stop_ids
from longcarry.launch.engine.engine import Engine
from longcarry.model.generation import Sampling, stream
from longcarry.model.state import State


def continuation(engine: Engine, tokenizer: Tokenizer, prompt: str) -> str:
    """The prompt and the likeliest tokens after it. All ranks must call it together."""
    device = engine.ranks.device
    given = tokenizer.encode([prompt], "eval.prompts")[0].tolist() or [tokenizer.eos_id]
    state = State.for_decoding(engine.config.model, 1, engine.dtype, device)
    tokens = stream(engine.call, torch.tensor([given], device=device), state, Sampling(vocab_size=tokenizer.vocab_size))
    with torch.compiler.set_stance("force_eager"):  # each length would be compiled anew
        added = [int(token) for token in islice(tokens, engine.config.eval.sample_tokens)]
    stops = stop_ids(tokenizer)
    text = [token for token in given if token not in (tokenizer.bos_id, tokenizer.eos_id)]
    return tokenizer.decode([*text, *takewhile(lambda token: token not in stops, added)])
