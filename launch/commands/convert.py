"""Add DSRN, MoDA or a memory of your own to a trained model without changing its logits, and write it as an export."""

import argparse

from longcarry.configs.load import load_conversion
from longcarry.configs.pretrained import read_pretrained, stop_ids_of
from longcarry.launch.arguments import add_trust_code, local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder: Qwen2, Llama, Echo-Hybrid or an export")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as model.dsrn.stride=4")
    parser.add_argument("--out", metavar="DIR", type=local_path, required=True, help="a new or empty folder")
    parser.add_argument("--tokenizer", metavar="NAME", help="the model's tokenizer, if it has no tokenizer.json")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of the weights (%(default)s)")
    add_trust_code(parser)


def run(options: argparse.Namespace) -> None:
    conversion = load_conversion(options.model, options.overrides, options.trust_code)
    source = read_pretrained(options.model)

    from longcarry.data.tokenizer.exported import stop_ids
    from longcarry.launch.model_tokenizer import load_recorded, tokenizer_of
    from longcarry.launch.runtime.precision import DTYPES
    from longcarry.launch.saved import vocabulary_of
    from longcarry.model.hub.export import write_export
    from longcarry.model.weights import first_weights, parameters_by_part

    model = conversion.model
    record = tokenizer_of(options.model, model.eos_token_id)
    vocabulary = None
    stops = stop_ids_of(options.model)
    if record or options.tokenizer:
        tokenizer = load_recorded(model, record, options.tokenizer)
        vocabulary = vocabulary_of(tokenizer, pretrained=True, as_declared=True)
        stops += stop_ids(tokenizer)
    history = "Converted from trained weights, whose logits it keeps within its window. What was added is untrained."
    weight_of = first_weights(model, conversion.seed)
    write_export(options.out, model, weight_of, vocabulary, history, DTYPES[options.precision], stop_ids=stops)
    before = parameters_by_part(source.model)
    after = parameters_by_part(model)
    added = ", ".join(f"{part} {count:,}" for part, count in (after - before).items())
    print(f"{options.out}: {after.total():,} parameters; window {model.window:,}, {model.sinks} sinks")
    print(f"parameters added: {added or 'none; model.dsrn={} adds DSRN, and model.moda={} adds MoDA'}")
    if not vocabulary:
        print(f"it has no tokenizer, since {options.model} has no tokenizer.json; --tokenizer gives it one")
