"""Add DSRN, MoDA or both to a trained model without changing its logits, and write it as an export."""

import argparse
from pathlib import Path

from longcarry.configs.load import load_conversion
from longcarry.configs.pretrained import read_pretrained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder: Qwen2, Llama, Echo-Hybrid or an export")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as model.dsrn.stride=4")
    parser.add_argument("--out", metavar="DIR", required=True, type=Path, help="a new or empty folder")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of the weights (%(default)s)")


def run(options: argparse.Namespace) -> None:
    conversion, source = load_conversion(options.model, options.overrides), read_pretrained(options.model)

    from longcarry.launch.saved import load_recorded, tokenizer_of, vocabulary_of
    from longcarry.launch.trainer.settings import DTYPES
    from longcarry.model.hub.export import write_export
    from longcarry.model.weights import first_weights, parameters_by_part

    model, tokenizer = conversion.model, tokenizer_of(source)
    if tokenizer and model.eos_token_id is not None:
        tokenizer = tokenizer.model_copy(update={"eos_id": model.eos_token_id})
    vocabulary = vocabulary_of(load_recorded(model, tokenizer))._replace(as_declared=True) if tokenizer else None
    history = "Converted from trained weights, whose logits it keeps within its window. What was added is untrained."
    weight_of = first_weights(model, conversion.seed)
    write_export(options.out, model, weight_of, vocabulary, history, DTYPES[options.precision])
    before, after = parameters_by_part(source.model), parameters_by_part(model)
    added = ", ".join(f"{part} {count:,}" for part, count in (after - before).items())
    print(f"{options.out}: {after.total():,} parameters; window {model.window:,}, {model.sinks} sinks")
    print(f"parameters added: {added or 'none; model.dsrn={} adds DSRN, and model.moda={} adds MoDA'}")
    if not tokenizer:
        print(f"it has no tokenizer, since {options.model} has no tokenizer.json")
