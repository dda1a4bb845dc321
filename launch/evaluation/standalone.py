"""`longcarry eval`: every rank holds the whole model, and reads its own lanes."""

import json
import math
from argparse import Namespace
from itertools import count
from pathlib import Path

from longcarry.configs.data import command_line_source
from longcarry.configs.errors import UserError
from longcarry.data.batches import MicroBatch
from longcarry.data.layout import Layout
from longcarry.data.sources import open_source
from longcarry.launch.evaluation.probe import TRIALS
from longcarry.launch.evaluation.reader import Reader
from longcarry.launch.evaluation.report import Report, evaluate
from longcarry.launch.saved import Saved, find_model
from longcarry.launch.trainer.kernel_choice import checked_kernels, fastest
from longcarry.launch.trainer.ranks import Ranks
from longcarry.launch.trainer.settings import DTYPES
from longcarry.model.block import Execution
from longcarry.model.decoder import Output
from longcarry.model.state import State
from longcarry.model.weights import assemble

FURTHEST_BY_DEFAULT = 16_384
LONGEST_HELD_WHOLE = 4096  # a longer window, such as a trained model's whole context, grows with the documents


def evaluate_saved(options: Namespace, layout: Layout, ranks: Ranks) -> None:
    saved, on_gpu = _same_on_all(options.model, ranks), ranks.device.type == "cuda"
    config, own = saved.model, saved.tokenizer
    corpus = ranks.first_says(
        lambda: open_source(command_line_source([options.data]), options.lanes, options.tokenizer)
    )
    used = corpus.manifest.tokenizer
    if used.vocab_size > config.vocab_size or (own and not own.gives_the_ids_of(used)):
        raise UserError(
            f"{options.data} was made with the tokenizer {used.name} and EOS {used.eos_id}, which are not the model's; "
            f"shard it again{f' with --tokenizer {own.name}' if own else ''}"
        )
    out = ranks.first_says(lambda: _folder(options.out, Path(options.model).absolute().name))
    dtype = DTYPES[options.precision or ("bf16" if on_gpu else "fp32")]
    held_whole = config.window <= LONGEST_HELD_WHOLE  # a window that grows has the portable attention
    name = fastest(config, ranks.device) if on_gpu or held_whole else "portable"
    kernels = checked_kernels(name, config, dtype, options.chunk, ranks)
    model = assemble(config, saved.weight_of, Execution(kernels)).to(ranks.device, dtype)

    def forward(micro: MicroBatch, state: State, **how: bool) -> Output:
        tokens, starts, targets = map(ranks.upload, micro)
        return model(tokens, starts, state, targets, **how)

    def zero_state() -> State:
        return (State.zeros if held_whole else State.for_decoding)(config, layout.rows, dtype, ranks.device)

    def publish(report: Report, table: str) -> None:
        if ranks.is_first:
            what = {"model": str(saved.checkpoint.path) if saved.checkpoint else options.model, "data": options.data}
            (out / "eval.json").write_text(json.dumps(what | report.record(), indent=1), encoding="utf-8")
            report.picture().savefig(out / "eval.png", dpi=150)
            ranks.say(f"{table}\n")

    reader = Reader(forward, zero_state, config, ranks, layout, options.lanes, options.chunk)
    tokenizer, distances = corpus.load_tokenizer(), options.recall
    report = evaluate(reader, {"": corpus}, tokenizer, options.tokens, [])
    publish(report, report.table())  # now, since the probe may take far longer
    if distances is None and not options.tokens:
        distances = [min(math.ceil(config.window * windows), FURTHEST_BY_DEFAULT) for windows in (0.5, 2, 8)]
    if distances:
        ranks.say(f"probing recall, in about {TRIALS * sum(set(distances)):,} tokens")
        report = report._replace(recall=evaluate(reader, {}, tokenizer, None, distances).recall)
        publish(report, report.recall_table())
    ranks.say(f"wrote {out}/eval.json and eval.png")


def _same_on_all(path: str, ranks: Ranks) -> Saved:
    """A run that is still training may save between one rank's look and another's."""
    checkpoint = ranks.first_says(lambda: find_model(path).checkpoint)
    return find_model(str(checkpoint.path) if checkpoint else path)


def _folder(given: Path | None, name: str) -> Path:
    """Made before the work, so that a folder which cannot be made costs none."""
    folder = given or next(path for n in count(1) if not (path := Path("evals", f"{name}-{n}")).exists())
    folder.mkdir(parents=True, exist_ok=True)
    return folder
