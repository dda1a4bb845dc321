"""Time the data path beside its peers, in one run: `python -m benchmarks.data [--datatrove PYTHON]`."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from longcarry.configs.data import DataConfig, Source
from longcarry.data.files.listing import find_files
from longcarry.data.loader.batches import batches
from longcarry.data.loader.lanes import Cursor
from longcarry.data.loader.layout import assign_lanes
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.source_reader import SourceCursor
from longcarry.data.prepare.documents import read_documents
from longcarry.data.shards.manifest import Manifest
from longcarry.data.shards.sources import open_source
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES, SPEC, load_tokenizer

LONGCARRY = Path(sys.executable).with_name("longcarry")
DATA = DataConfig(train="-", lanes=8, chunk=8192)
DOCUMENT_TOKENS = 665
DOCUMENT_CHARACTERS = 2700
CORES = len(os.sched_getaffinity(0))

DATATROVE = """
import os, sys
os.environ["TOKENIZERS_PARALLELISM"] = "false"
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
folder, tokenizer, out, tasks = sys.argv[1:]
steps = [JsonlReader(folder), DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)]
LocalPipelineExecutor(steps, tasks=int(tasks), logging_dir=out + "/logs", start_method="fork").run()
"""
BATCHES = """
import json, pathlib, sys, time, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[2])
texts = [json.loads(line)["text"] for file in pathlib.Path(sys.argv[1]).iterdir() for line in file.open()]
began = time.perf_counter(), time.process_time()
for first in range(0, len(texts), 1000):
    [encoding.ids for encoding in tokenizer.encode_batch_fast(texts[first : first + 1000], add_special_tokens=False)]
print([time.perf_counter() - began[0], time.process_time() - began[1]])
"""


def seconds(function: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    function()
    return clock() - began


def medians(rounds: int, *timers: Callable[[], float]) -> list[float]:
    """Run the timers in turn, so that a busy machine slows them all alike, and return the median of each."""
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for timer, taken in zip(timers, times, strict=True):
            taken.append(timer())
    return [statistics.median(taken) for taken in times]


def show(what: str, figure: str, ratio: float | None = None) -> None:
    shown_ratio = "" if ratio is None else f"{ratio:.2f}"
    print(f"{what:<58}{figure:>20}{shown_ratio:>8}", flush=True)


def token_shards(folder: Path, documents: int) -> Path:
    ids = np.arange(2**16) % 256
    lengths = np.random.default_rng(0).geometric(1 / DOCUMENT_TOKENS, documents)
    write_shards((ids[:length] for length in lengths), folder, BYTES, shard_tokens=2_000_000)
    return folder


def read(folder: Path, steps: int, cursors: dict[int, Cursor] | None = None) -> None:
    corpus = open_source(Source(path=str(folder)), DATA.lanes, BYTES.name)
    layout = assign_lanes(DATA.lanes, micro_batch=DATA.lanes, rank=0, ranks=1)
    loader = batches(Mixture.of(corpus), DATA, 0, layout, cursors or {})
    for _ in islice(loader, steps):
        pass


def read_epoch(folder: Path) -> None:
    read(folder, Manifest.read(folder).tokens // DATA.tokens_per_step)


def decode_with_webdataset(tars: list[Path]) -> None:
    import webdataset

    for _ in webdataset.WebDataset(list(map(str, tars)), shardshuffle=False).decode():
        pass


def reading(folder: Path, external: Path) -> None:
    manifest = Manifest.read(folder)
    tars = [folder / shard.file for shard in manifest.shards]
    steps = manifest.tokens // DATA.tokens_per_step
    external.mkdir()
    for tar in tars:
        (external / tar.name).hardlink_to(tar)
    read(external, 1)  # this indexes them
    decode_with_webdataset(tars[:1])  # and this imports torch, so that neither is timed
    readers = {
        "webdataset, decoding": partial(decode_with_webdataset, tars),
        "lanes: shuffled, checked and packed": partial(read, folder, steps),
        "the same tars as another tool's, without their manifest": partial(read, external, steps),
    }
    times = medians(3, *(partial(seconds, reader, time.process_time) for reader in readers.values()))
    for what, taken in zip(readers, times, strict=True):
        show(what, f"{manifest.tokens / taken:,.0f} tokens/s", times[0] / taken)


def resuming(folder: Path) -> None:
    late = dict.fromkeys(range(DATA.lanes), (SourceCursor(span=10**7, document=3, taken=10**7 * 2**15),))
    read_first = partial(read, folder, 1)
    read_later = partial(read, folder, 1, late)
    first, later = medians(9, partial(seconds, read_first), partial(seconds, read_later))
    show("opening the shards and reading step 1", f"{first * 1000:.1f} ms")
    show("the same, resuming after 40 million steps", f"{later * 1000:.1f} ms", later / first)


def _peak(function: Callable[[], object]) -> float:
    function()
    status = Path("/proc/self/status").read_text()
    kibibytes = status.partition("VmHWM:")[2].split()[0]
    return int(kibibytes) / 1024


def peak_mib(function: Callable[[], object]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak, function).result()


def shard_here(text: Path, out: Path, tokenizer: object) -> None:
    from longcarry.launch.cli import main

    with redirect_stdout(None):
        main(["shard", str(text), f"--out={out}", f"--tokenizer={tokenizer}", "--workers=1", "--shuffle"])


def memory(small: Path, large: Path, texts: Path, scratch: Path) -> None:
    epochs = [partial(read_epoch, folder) for folder in (small, large)]
    tenfold = scratch / "tenfold.jsonl"
    tenfold.write_bytes(10 * (texts / "0.jsonl").read_bytes())
    sharding = [partial(shard_here, file, scratch / file.stem, "bytes") for file in (texts / "0.jsonl", tenfold)]
    for what, functions in (("reading an epoch", epochs), ("sharding", sharding)):
        once, ten_times = map(peak_mib, functions)
        show(f"peak memory, {what}", f"{once:,.0f} MiB")
        show("the same, of ten times the corpus", f"{ten_times:,.0f} MiB", ten_times / once)
    book = scratch / "book.txt"
    book.write_text("a long document. " * (10**8 // 17))
    sharding_peak = peak_mib(partial(shard_here, book, scratch / "book", "bytes"))
    show("peak memory, sharding one document of 100 MB", f"{sharding_peak:,.0f} MiB")
    reading_peak = peak_mib(partial(read, scratch / "book", 200))
    show("peak memory, 8 lanes in that document", f"{reading_peak:,.0f} MiB")


def cut_into_documents(pattern: str) -> Iterator[str]:
    for file in find_files([pattern]):
        for text in read_documents(Path(file.path)):
            for begin in range(0, len(text), DOCUMENT_CHARACTERS):
                yield text[begin : begin + DOCUMENT_CHARACTERS]


def write_texts(folder: Path, pattern: str, megabytes: int) -> Path:
    """Cut real text into documents as long as web pages, and write one file for each core. Short text is repeated."""
    lines = cycle(json.dumps({"text": text}) + "\n" for text in cut_into_documents(pattern))
    count = megabytes * 10**6 // DOCUMENT_CHARACTERS
    folder.mkdir()
    for number in range(CORES):
        (folder / f"{number}.jsonl").write_text("".join(islice(lines, count)))
    return folder


def timed(*command: object) -> tuple[float, float]:
    """Return the elapsed seconds and the CPU seconds that the command prints, or else those of the whole command."""
    before = os.times()
    output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
    *_, user, system, elapsed = np.subtract(os.times(), before)
    return json.loads(output) if output.startswith("[") else (elapsed, user + system)


def sharding(texts: Path, scratch: Path, name: str, datatrove: str | None, rounds: int) -> None:
    spec = scratch / SPEC
    spec.write_bytes(load_tokenizer(name).files[SPEC])
    times: dict[str, list[tuple[float, float]]] = {}
    for number in range(rounds):
        out = scratch / f"out-{number}"
        commands: dict[str, list[object]] = {
            "the tokenizer's batches, without start-up": [sys.executable, "-c", BATCHES, texts, spec],
            "longcarry shard, the whole command": [LONGCARRY, "shard", texts, "--tokenizer", scratch, "--out", out],
        }
        if datatrove:
            commands["datatrove, a task a core"] = [datatrove, "-c", DATATROVE, texts, spec, f"{out}-peer", CORES]
        for what, command in commands.items():
            times.setdefault(what, []).append(timed(*command))
    tokens = Manifest.read(out).tokens
    middles = np.median(list(times.values()), axis=1)
    for column, clock in enumerate(("", "; CPU time")):
        for what, taken in zip(times, middles[:, column], strict=True):
            show(what + clock, f"{tokens / taken:,.0f} tokens/s", middles[0, column] / taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default=f"{sysconfig.get_path('stdlib')}/*.py", help="text files to shard")
    parser.add_argument("--megabytes", type=int, default=40, help="of that text, for each core")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--datatrove", metavar="PYTHON", help="an interpreter that has datatrove and orjson")
    parser.add_argument("--rounds", type=int, default=1, help="of sharding")
    options = parser.parse_args()
    print(f"{CORES} cores\n{'':<78}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["LONGCARRY_CACHE"] = str(scratch / "cache")
        small = token_shards(scratch / "small", 15_000)
        large = token_shards(scratch / "large", 150_000)
        texts = write_texts(scratch / "texts", options.text, options.megabytes)
        reading(small, scratch / "external")
        resuming(large)
        memory(small, large, texts, scratch)
        sharding(texts, scratch, options.tokenizer, options.datatrove, options.rounds)


if __name__ == "__main__":
    main()
