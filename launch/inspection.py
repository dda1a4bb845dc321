"""`longcarry inspect`: describe and check shards, or print the text that one step of a run trains on."""

import tempfile
from pathlib import Path

from longcarry.configs.data import Source
from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.loader.replay import transcript
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.inspection import describe, find_damage, summary_line
from longcarry.data.shards.sources import open_source
from longcarry.launch.checkpoint.format import retry_if_pruned
from longcarry.launch.corpora import open_corpora
from longcarry.launch.run.replay import StepReplay


def survey_source(name: str, source: Source, quick: bool) -> None:
    _survey({name: open_source(source, 1, None, prepare=False)}, quick)


def survey_config(config: Config, quick: bool) -> None:
    """Survey every source that a config trains or evaluates on."""
    with tempfile.TemporaryDirectory() as scratch:
        mixture, held_out = open_corpora(config, Path(scratch), prepare=False)
        corpora = {f"data.train.{name}, {share:.1%} of the tokens": corpus for name, corpus, share in mixture.parts}
        corpora |= {f"data.validation.{name}": corpus for name, corpus in held_out.items()}
        _survey(corpora, quick)


def _survey(corpora: dict[str, Corpus], quick: bool) -> None:
    """Print what each corpus holds and check its shards. The faults of all are raised together at the end."""
    faults = []
    for name, corpus in corpora.items():
        is_whole = True
        try:
            corpus.prepare()
            lines = list(describe(corpus))
        except UserError as error:  # this is only the first fault; `find_damage` finds the others
            is_whole = False
            lines = [summary_line(corpus.manifest)]
            faults.append(str(error))
        print(f"{name}: " + "\n".join(lines), flush=True)
        if quick and is_whole:
            continue
        damaged = find_damage(corpus, quick)
        faults += damaged
        result = f"{len(damaged):,} DAMAGED shards" if damaged else "every shard is intact"
        print(f"integrity: {result}", flush=True)
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))


def show_step(config: Config, step: int, lanes: list[int]) -> None:
    """Print the text that each of the lanes reads in that step."""
    with tempfile.TemporaryDirectory() as scratch:
        mixture, _ = open_corpora(config, Path(scratch))
        if not all(0 <= lane < config.data.lanes for lane in lanes):
            raise UserError(f"--lane is from 0 to {config.data.lanes - 1}")
        replay = retry_if_pruned(lambda: StepReplay(config, config.run_folder, mixture, step))
        tokenizer = mixture.parts[0].corpus.load_tokenizer()
        for lane in lanes:
            lane_of, cursor = replay.lane(lane)
            text = transcript(mixture, lane_of, cursor, replay.end - replay.begin, tokenizer)
            heading = f"step {step}, lane {lane}: its tokens {replay.begin:,} to {replay.end - 1:,}"
            print(f"⟦{heading}⟧\n{text}", flush=True)
