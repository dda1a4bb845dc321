"""Write a checkpoint as a Hugging Face folder. Needs no GPU."""

import argparse

from longcarry.launch.arguments import add_trust_code, local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help="a run folder, for its newest checkpoint, or a checkpoint")
    parser.add_argument("--out", metavar="DIR", type=local_path, required=True, help="a new or empty folder")
    parser.add_argument("--tokenizer", metavar="NAME", help="where the run's tokenizer is, if the run has no copy")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of the weights (%(default)s)")
    add_trust_code(parser)


def run(options: argparse.Namespace) -> None:
    from longcarry.configs.errors import UserError
    from longcarry.data.tokenizer.exported import stop_ids
    from longcarry.launch.model_tokenizer import load_recorded
    from longcarry.launch.runtime.precision import DTYPES
    from longcarry.launch.saved import find_model, vocabulary_of
    from longcarry.model.hub.export import is_stock, write_export

    model, weight_of, record, checkpoint = find_model(options.model, options.trust_code)
    if checkpoint is None:
        raise UserError(f"{options.model} is neither a run nor a checkpoint; `longcarry convert` takes such a model")
    origin = "from trained weights" if model.init_from else "from scratch"
    history = f"Trained {origin} for {checkpoint.record.step:,} steps, on {checkpoint.record.tokens:,} tokens."
    tokenizer = load_recorded(model, record, options.tokenizer)
    vocabulary = vocabulary_of(tokenizer, pretrained=bool(model.init_from))
    dtype = DTYPES[options.precision]
    error = write_export(options.out, model, weight_of, vocabulary, history, dtype, stop_ids=stop_ids(tokenizer))
    kind = "a stock Qwen2" if is_stock(model) else "load it with trust_remote_code=True"
    print(f"{options.out}: step {checkpoint.record.step:,}, from {checkpoint.path}; {kind}")
    print(f"under transformers, its logits are within {error:.0e} of the checkpoint's")
