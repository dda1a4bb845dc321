"""Time `longcarry shard` on the same documents in each format: `python -m benchmarks.formats`."""

import argparse
import csv
import json
import lzma
import shutil
import struct
import sysconfig
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.data import medians, peak_mib, seconds, write_texts
from longcarry.data.files.compression import zstd
from longcarry.data.tokenizer import BYTES
from longcarry.launch.cli import main as longcarry


def write_formats(lines: Path, folder: Path) -> list[Path]:
    """Write the documents of a JSON Lines file in every other format."""
    content = lines.read_bytes()
    rows = [json.loads(line) for line in content.splitlines()]
    (folder / "a.jsonl.zst").write_bytes(zstd.compress(content))
    (folder / "a.jsonl.xz").write_bytes(lzma.compress(content, preset=1))
    (folder / "array.json").write_text(json.dumps(rows))
    with (folder / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["text"])
        writer.writeheader()
        writer.writerows(rows)
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    with pyarrow.ipc.new_stream(folder / "a.arrow", table.schema) as batches:
        batches.write_table(table, max_chunksize=1000)
    texts = [row["text"].encode() for row in rows]
    record = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: %d\r\n\r\n%s\r\n\r\n"
    (folder / "a.wet").write_bytes(b"".join(record % (len(text), text) for text in texts))
    documents = [np.append(np.frombuffer(text, np.uint8), BYTES.eos_id).astype("<u2") for text in texts]
    for name in ("nanogpt.bin", "megatron.bin"):
        np.concatenate(documents).tofile(folder / name)
    lengths = np.array([len(ids) for ids in documents], "<i4")
    offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    bounds = np.arange(len(lengths) + 1, dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(bounds))
    (folder / "megatron.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + bounds.tobytes())
    return sorted(file for file in folder.iterdir() if file.suffix != ".idx")


def shard(file: Path, out: Path) -> None:
    """Shard as bytes and in one process, so that no tokenizer hides the time that reading takes."""
    with redirect_stdout(None):
        longcarry(["shard", str(file), f"--out={out}", "--tokenizer=bytes", "--workers=1"])
    shutil.rmtree(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default=f"{sysconfig.get_path('stdlib')}/*.py", help="text files to shard")
    parser.add_argument("--megabytes", type=int, default=40, help="of that text (%(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        lines = write_texts(scratch / "texts", options.text, options.megabytes) / "0.jsonl"
        (scratch / "formats").mkdir()
        files = [lines, *write_formats(lines, scratch / "formats")]
        jobs = [partial(shard, file, scratch / "out") for file in files]
        times = medians(5, *(partial(seconds, job, time.process_time) for job in jobs))
        for file, job, taken in zip(files, jobs, times, strict=True):
            speed = options.megabytes / taken
            print(f"{file.name:<16}{speed:>6.0f} MB/s of CPU time{times[0] / taken:>7.2f}{peak_mib(job):>7.0f} MiB")


if __name__ == "__main__":
    main()
