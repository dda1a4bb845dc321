"""Stream a model's continuation of a prompt."""

import argparse
import math
import os
import sys
from contextlib import suppress
from itertools import islice, takewhile

from longcarry.configs.errors import UserError
from longcarry.launch.arguments import add_trust_code, positive
from longcarry.launch.runtime.environment import prepare_compilers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run, a checkpoint, an export, or a model that convert takes")
    parser.add_argument(
        "--prompt", metavar="TEXT", required=True, help="a document's beginning; - reads standard input"
    )
    parser.add_argument("--tokens", metavar="N", type=positive, default=256, help="the most to add (%(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    parser.add_argument("--top-k", metavar="K", type=positive, help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", metavar="P", type=float, default=1.0, help="or among those that make up this share")
    parser.add_argument("--seed", type=int, default=0, help="for sampling (%(default)s)")
    parser.add_argument("--tokenizer", metavar="NAME", help="where the model's tokenizer is, if it has no copy")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of the weights (%(default)s)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="a GPU if there is one")
    add_trust_code(parser)


def run(options: argparse.Namespace) -> None:
    if not (0 <= options.temperature < math.inf and 0 < options.top_p <= 1):
        raise UserError("--temperature must be 0 or more, and --top-p above 0 and at most 1")
    if options.temperature == 0 and (options.top_k or options.top_p < 1):
        raise UserError("--top-k and --top-p narrow sampling; give a --temperature too")
    if not -(2**63) <= options.seed < 2**64:
        raise UserError("--seed must fit in 64 bits")
    text = _prompt(options.prompt)
    prepare_compilers()

    import torch

    from longcarry.data.tokenizer.exported import stop_ids
    from longcarry.launch.model_tokenizer import load_recorded
    from longcarry.launch.runtime.gpus import cuda_fault
    from longcarry.launch.runtime.precision import DTYPES
    from longcarry.launch.saved import find_model
    from longcarry.model.generation import Sampling, lay_out_for_decoding, stream
    from longcarry.model.replay import ReplayedDecoder
    from longcarry.model.state import State
    from longcarry.model.weights import assemble

    if options.device != "cpu" and (fault := cuda_fault()):
        raise UserError(fault)
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: torch finds no GPU")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = DTYPES[options.precision]
    model, weight_of, record, _ = find_model(options.model, options.trust_code)
    tokenizer = load_recorded(model, record, options.tokenizer)
    stops = stop_ids(tokenizer)
    prompt = tokenizer.encode([text], "the prompt")[0].tolist()
    if not prompt:
        raise UserError("the prompt has no tokens")
    decoder = lay_out_for_decoding(assemble(model, lambda name, shape: weight_of(name, shape).to(device, dtype)))
    temperature = options.temperature
    if temperature > 0:
        temperature = max(temperature, torch.finfo(torch.float32).tiny)  # or fp32 would round it to 0
    sampling = Sampling(temperature, options.top_k, options.top_p, options.seed, tokenizer.vocab_size)
    with torch.inference_mode(), suppress(BrokenPipeError):
        if options.prompt != "-":
            os.write(1, text.encode())
        state = State.for_decoding(model, 1, dtype, device)
        forward = ReplayedDecoder(decoder, len(prompt) + options.tokens) if device == "cuda" else decoder
        tokens = stream(forward, torch.tensor([prompt], device=device), state, sampling)
        ids = map(int, islice(tokens, min(options.tokens, sys.maxsize)))
        added = takewhile(lambda token: token not in stops, ids)
        for piece in tokenizer.decode_stream(prompt, added):
            os.write(1, piece.encode())
        os.write(1, b"\n")


def _prompt(argument: str) -> str:
    if argument == "-" and sys.stdin is None:
        raise UserError("--prompt - reads standard input, which is closed")
    content = sys.stdin.buffer.read() if argument == "-" else os.fsencode(argument)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"the prompt is not UTF-8: {error}") from None
    if not text:
        raise UserError("the prompt is empty; a document's first token has to be given")
    return text
