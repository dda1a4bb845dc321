"""`longcarry eval`: every rank holds the whole model, and reads its own lanes."""

import io
import json
import math
from argparse import Namespace
from itertools import count
from pathlib import Path
from typing import Any

from longcarry.configs.data import command_line_source
from longcarry.configs.errors import UserError
from longcarry.configs.files import write_atomically
from longcarry.data.loader.batches import MicroBatch
from longcarry.data.loader.layout import Layout
from longcarry.data.prepare.recall import Recall
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.sources import open_source
from longcarry.data.tokenizer import Tokenizer, Unencodable, load_tokenizer
from longcarry.launch.evaluation.recall import TRIALS
from longcarry.launch.evaluation.report import Report, evaluate
from longcarry.launch.evaluation.scorer import Scorer
from longcarry.launch.pairing import check_encodable, check_model_reads, check_stated_tokenizer, follow_model
from longcarry.launch.runtime.kernel_choice import checked_kernels, fastest
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.saved import Saved, find_model
from longcarry.model.block import Execution
from longcarry.model.decoder import Output
from longcarry.model.state import State
from longcarry.model.weights import assemble

FURTHEST_BY_DEFAULT = 16_384
LONGEST_HELD_WHOLE = 4096  # a longer window, such as a trained model's whole context, grows with the documents


def evaluate_saved(options: Namespace, layout: Layout, ranks: Ranks) -> None:
    saved = _same_on_all(options.model, options.trust_code, ranks)
    on_gpu = ranks.device.type == "cuda"
    config = saved.model
    corpus = ranks.on_rank_zero(lambda: _checked_corpus(options, saved))
    tokenizer = corpus.load_tokenizer()
    distances = _distances(options, config.window, tokenizer, ranks)
    out = ranks.on_rank_zero(lambda: _folder(options.out, Path(options.model).absolute().name))
    dtype = DTYPES[options.precision or ("bf16" if on_gpu else "fp32")]
    held_whole = config.window <= LONGEST_HELD_WHOLE  # a window that grows has the portable attention
    name = fastest(config, ranks.device) if on_gpu or held_whole else "portable"
    kernels = checked_kernels(name, config, dtype, options.chunk, ranks)
    model = assemble(config, saved.weight_of, Execution(kernels)).to(ranks.device, dtype)

    def forward(micro: MicroBatch, state: State, **how: Any) -> Output:
        tokens, starts, targets = map(ranks.upload, micro)
        return model(tokens, starts, state, targets, **how)

    def zero_state() -> State:
        new_state = State.zeros if held_whole else State.for_decoding
        return new_state(config, layout.rows, dtype, ranks.device)

    def publish(report: Report, table: str) -> None:
        if ranks.is_first:
            what = {"model": str(saved.checkpoint.path) if saved.checkpoint else options.model, "data": options.data}
            picture = io.BytesIO()
            report.picture().savefig(picture, format="png", dpi=150)
            write_atomically(out / "eval.png", picture.getvalue())
            write_atomically(out / "eval.json", json.dumps(what | report.record(), indent=1).encode())
            ranks.say(f"{table}\n")

    scorer = Scorer(forward, zero_state, config, ranks, layout, options.lanes, options.chunk)
    report = evaluate(scorer, {"": corpus}, tokenizer, options.tokens, [])
    publish(report, report.table())  # now, since the probe may take far longer
    if distances:
        ranks.say(f"probing recall, in about {TRIALS * sum(set(distances)):,} tokens")
        report = report._replace(recall=evaluate(scorer, {}, tokenizer, None, distances).recall)
        publish(report, report.recall_table())
    ranks.say(f"wrote {out}/eval.json and eval.png")


def _checked_corpus(options: Namespace, saved: Saved) -> Corpus:
    if not (saved.tokenizer or options.tokenizer):
        raise UserError(
            f"{options.model} has no tokenizer.json, so {options.data} cannot be checked against it; "
            "name the model's tokenizer with --tokenizer"
        )
    source = command_line_source([options.data], tokenizer=options.tokenizer)
    corpus = open_source(source, options.lanes, options.tokenizer)
    check_stated_tokenizer(source, corpus)
    own = saved.tokenizer or load_tokenizer(options.tokenizer, corpus.manifest.tokenizer.eos_id).record
    check_encodable(corpus)
    follow_model(corpus, own)
    check_model_reads(saved.model, own, corpus)
    return corpus


def _distances(options: Namespace, window: int, tokenizer: Tokenizer, ranks: Ranks) -> list[int]:
    """Those at which recall is probed. A tokenizer that cannot spell the task is found before any work is done."""
    distances = options.recall
    if distances is None and not options.tokens:
        distances = [min(math.ceil(window * windows), FURTHEST_BY_DEFAULT) for windows in (0.5, 2, 8)]
    if not distances:
        return []
    try:
        Recall(tokenizer)
    except Unencodable as error:
        if options.recall:
            raise
        ranks.say(f"recall is not probed, since {error}")
        return []
    return distances


def _same_on_all(path: str, trust_code: bool, ranks: Ranks) -> Saved:
    """A run that is still training may save between one rank's look and another's."""
    checkpoint = ranks.on_rank_zero(lambda: find_model(path, trust_code).checkpoint)
    return find_model(str(checkpoint.path) if checkpoint else path, trust_code)


def _folder(given: Path | None, name: str) -> Path:
    """Made before the work, so that a folder which cannot be made costs none."""
    numbered = (Path("evals", f"{name}-{number}") for number in count(1))
    folder = given or next(path for path in numbered if not path.exists())
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the folder {folder}: {error.strerror}") from None
    return folder
