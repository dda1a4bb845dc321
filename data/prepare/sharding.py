"""`longcarry shard`: from files to a folder of shards, in a way that can be interrupted and shared out.

The files fall into parts, and a part's documents into piles, by rules that know nothing of tasks or workers. So
whoever writes a pile writes the same bytes, and no lock is needed. The task that finds all parts done numbers the
shards and writes the manifest.
"""

import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from longcarry.configs.errors import UserError
from longcarry.configs.files import remove_partial_files, write_atomically
from longcarry.configs.output import names_in, require_empty
from longcarry.data.files.storage import File, digest
from longcarry.data.files.workers import Workers, worker_count
from longcarry.data.formats.records import BadRecord, Record
from longcarry.data.loader.shuffle import permutation
from longcarry.data.prepare.bpe import train_bpe
from longcarry.data.prepare.documents import records_to_shard
from longcarry.data.prepare.inputs import identities
from longcarry.data.prepare.shard_groups import Outcome, Settings, ShardGroup, ids_of_records, write_group
from longcarry.data.shards.manifest import MANIFEST, UNFINISHED, Manifest, Shard
from longcarry.data.shards.writer import NO_DOCUMENT, write_manifest
from longcarry.data.tokenizer import SETTINGS, SPEC, Tokenizer, from_files

VALIDATION = "validation"
MARKER = "longcarry-shard"  # a folder in UNFINISHED, which tells it from another tool's
BYTES_A_TOKEN = 4  # so that a part fills about one shard
BATCH_BYTES = 2**19


def claim_output(out: Path) -> None:
    """Refuse a folder that holds anything but this command's work."""
    # Other tasks may be at work, so things are looked for in the order in which they come and go.
    work = out / UNFINISHED
    others, begun = names_in(out) - {UNFINISHED}, names_in(work)
    if others:  # shards are moved there only from piles
        is_ours = MARKER in begun and any("pile-0.json" in names_in(work / name) for name in begun)
    else:
        is_ours = (MARKER in begun or not begun) and not (out.is_file() or work.is_file())
    if Manifest.find(out):
        return
    if not is_ours:
        require_empty(out)
    with suppress(FileNotFoundError):  # another task has finished, and is clearing up
        (work / MARKER).mkdir(parents=True, exist_ok=True)


def trained_tokenizer(files: list[File], out: Path, settings: Settings, size: int) -> Tokenizer:
    """Trained once, and kept for the same command's next run on the same files."""
    name = f"bpe-{size}"
    folder = out / UNFINISHED / f"bpe-{digest(size, settings.field, settings.member, identities(files))}"
    if manifest := Manifest.find(out):
        if manifest.tokenizer.name != name:
            require_empty(out)
        folder = out
    elif not (folder / SETTINGS).exists():
        for file, content in train_bpe(files, settings.field, settings.member, size).items():
            write_atomically(folder / file, content)
    return from_files(name, {file: (folder / file).read_bytes() for file in (SPEC, SETTINGS)})


class ShardingJob:
    def __init__(
        self, files: list[File], out: Path, tokenizer: Tokenizer, settings: Settings, skip_bad: bool, trained: bool
    ) -> None:
        """A `trained` tokenizer changes with the files, so the same command may find piles that another one made."""
        self.out, self.tokenizer, self.settings, self.skip_bad = out, tokenizer, settings, skip_bad
        if settings.shuffle:
            files = [files[number] for number in permutation(len(files), f"{settings.seed}/files")]
        self.parts = list(_groups(((file, file.size) for file in files), BYTES_A_TOKEN * settings.shard_tokens))
        self._way = digest(settings.identity, tokenizer.identity, tokenizer.eos_id, tokenizer.bos_id)
        self._options = digest(settings.identity, tokenizer.name) if trained else self._way
        self._recipe = digest(self._way, identities(files))

    def run(self, task: int, tasks: int, workers: int | None) -> Manifest | None:
        """Write this task's parts. Returns None while other tasks' are missing."""
        try:
            if not (self.out / MANIFEST).exists():
                self._require_same_way()
                self._write_parts(range(len(self.parts))[task::tasks], workers)
                self._finish()
        except FileNotFoundError:
            if not (self.out / MANIFEST).exists():  # or else another task has finished, and cleared up
                raise
        if not (self.out / MANIFEST).exists():
            return None
        if (manifest := Manifest.find(self.out)) is None or manifest.recipe != self._recipe:
            require_empty(self.out)
        remove_partial_files(self.out)
        remove_partial_files(self.out / VALIDATION)
        shutil.rmtree(self.out / UNFINISHED, ignore_errors=True)
        return manifest

    def unfinished(self) -> list[int]:
        return [part for part in range(len(self.parts)) if not _is_whole(self._piles(part))]

    def _require_same_way(self) -> None:
        if any(
            not pile.parent.name.startswith(self._options) for pile in (self.out / UNFINISHED).glob("*/pile-*.json")
        ):
            raise UserError(
                f"{self.out} holds unfinished shards made with other options or another tokenizer; "
                "repeat that command, or remove the folder"
            )

    def _folder(self, part: int) -> Path:
        """Named after the part's files, so that mending one redoes only its part."""
        return self.out / UNFINISHED / f"{self._options}-{digest(self._way, part, identities(self.parts[part]))}"

    def _piles(self, part: int) -> list[ShardGroup]:
        piles, folder = [], self._folder(part)
        with suppress(FileNotFoundError):
            for number in count():
                piles.append(ShardGroup.model_validate_json((folder / f"pile-{number}.json").read_bytes()))
        return piles

    def _write_parts(self, parts: range, worker_limit: int | None) -> None:
        left = [part for part in self.unfinished() if part in parts]
        total, to_do = (sum(file.size for part in some for file in self.parts[part]) for some in (parts, left))
        function = partial(ids_of_records, self.tokenizer, self.settings)
        terminal = sys.stderr.isatty()  # a job's log gets the bar once a minute
        pace: dict[str, Any] = {
            "delay": 0 if terminal else 60,
            "mininterval": 0.1 if terminal else 60,
            "maxinterval": 60,
        }
        with (
            closing(Workers(function, worker_limit or worker_count(to_do))) as workers,
            tqdm(total=total, initial=total - to_do, unit="B", unit_scale=True, leave=False, **pace) as bar,
        ):
            for part in left:
                piles, folder = self._piles(part), self._folder(part)
                folder.mkdir(exist_ok=True)
                records = islice(self._records(part, bar), sum(pile.records for pile in piles), None)
                outcomes = self._outcomes(records, workers)
                while not _is_whole(piles):
                    piles.append(write_group(outcomes, folder, f"{part}-{len(piles)}", self.settings, self._on_bad))
                    write_atomically(folder / f"pile-{len(piles) - 1}.json", piles[-1].model_dump_json().encode())

    def _records(self, part: int, bar: tqdm) -> Iterator[Record]:
        settings = self.settings
        for file in self.parts[part]:
            end = bar.n + file.size
            yield from records_to_shard(file, settings.field, settings.member, settings.ids, self.tokenizer, bar.update)
            bar.update(end - bar.n)  # not every byte is read

    def _outcomes(self, records: Iterator[Record], workers: Workers) -> Iterator[Outcome]:
        batches = _groups(((record, len(record.data) + len(record.where)) for record in records), BATCH_BYTES)
        dtype = self.tokenizer.encode([""])[0].dtype
        for results in workers.map(batches, lambda batch: sum(len(record.data) for record in batch)):
            yield from (np.frombuffer(result, dtype) if isinstance(result, bytes) else result for result in results)

    def _on_bad(self, error: BadRecord) -> None:
        if not self.skip_bad:
            raise UserError(f"{error}\nMend it, or pass --skip-bad, and run the command again")
        tqdm.write(f"skipped {error}", sys.stderr)

    def _finish(self) -> None:
        piles = {self._folder(part): self._piles(part) for part in range(len(self.parts))}
        if not all(map(_is_whole, piles.values())):
            return
        train = [(folder, shard) for folder in piles for pile in piles[folder] for shard in pile.train]
        validation = [(folder, shard) for folder in piles for pile in piles[folder] for shard in pile.validation]
        if not train:
            shutil.rmtree(self.out / UNFINISHED, ignore_errors=True)
            raise UserError("every document was held out; lower --held-out" if validation else NO_DOCUMENT)
        if validation:
            write_manifest(self.out / VALIDATION, _move(validation, self.out / VALIDATION), self.tokenizer)
        skipped = sum(pile.skipped for some in piles.values() for pile in some)
        write_manifest(self.out, _move(train, self.out), self.tokenizer, recipe=self._recipe, skipped=skipped)


def _groups(sized: Iterable[tuple], limit: int) -> Iterator[list]:
    """Consecutive items, until their sizes reach the limit."""
    group, total = [], 0
    for item, size in sized:
        group.append(item)
        if (total := total + size) >= limit:
            yield group
            group, total = [], 0
    if group:
        yield group


def _is_whole(piles: list[ShardGroup]) -> bool:
    return bool(piles) and piles[-1].is_last


def _move(shards: list[tuple[Path, Shard]], out: Path) -> list[Shard]:
    out.mkdir(exist_ok=True)
    moved = []
    for number, (folder, shard) in enumerate(shards):
        names = {"file": f"shard-{number:06d}.tar", "index": f"shard-{number:06d}.index.npy"}
        for key, name in names.items():
            with suppress(FileNotFoundError):  # an interrupted run, or another task, has moved it
                (folder / getattr(shard, key)).replace(out / name)
        if (out / names["file"]).stat().st_size != shard.bytes:
            raise UserError(f"{out / names['file']} is not the shard that was written; remove {out}, and shard again")
        moved.append(shard.model_copy(update=names))
    return moved
