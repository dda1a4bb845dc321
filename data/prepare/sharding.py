"""`longcarry shard`: turn files into a folder of shards, in a job that can be interrupted, and split among tasks.

The files are divided into parts, and each part's documents into shard groups, by rules that do not depend on the
number of tasks or workers. Whoever writes a group therefore writes the same bytes, and no lock is needed. The task that
finds every part finished numbers the shards and writes the manifest.
"""

import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from longcarry.configs.errors import UserError
from longcarry.configs.files import remove_partial_files, write_atomically
from longcarry.configs.output import UNFINISHED, names_in, require_empty
from longcarry.data.files.storage import File, digest
from longcarry.data.files.workers import Workers, batched_by_size, worker_count
from longcarry.data.formats.records import BadRecord, Record
from longcarry.data.loader.shuffle import permutation
from longcarry.data.prepare.bpe import train_bpe
from longcarry.data.prepare.documents import records_to_shard
from longcarry.data.prepare.encoding import encode_records, encoded_dtype
from longcarry.data.prepare.inputs import identities
from longcarry.data.prepare.settings import Settings
from longcarry.data.prepare.shard_groups import Outcome, ShardGroup, write_group
from longcarry.data.shards.manifest import MANIFEST, Manifest, Shard
from longcarry.data.shards.writer import NO_DOCUMENT, write_manifest
from longcarry.data.tokenizer import SETTINGS, SPEC, Tokenizer, from_files

VALIDATION = "validation"
MARKER = "longcarry-shard"  # a folder in UNFINISHED, which shows that the work there is this command's
GROUP_FILE = "pile-{}.json"  # records a finished group, by its number, in the folder of its part
BYTES_PER_TOKEN = 4  # of typical text, so that a part fills about one shard
BATCH_BYTES = 2**19  # of records, sent to a worker at once


def claim_output(out: Path) -> None:
    """Mark the folder as this command's, and refuse one that holds anything else."""
    # Other tasks may be at work, so files are looked for in the order in which they appear and disappear.
    work = out / UNFINISHED
    in_place = names_in(out) - {UNFINISHED}
    begun = names_in(work)
    if in_place:  # shards are moved into place only from finished groups
        has_a_group = any(GROUP_FILE.format(0) in names_in(work / name) for name in begun)
        is_ours = MARKER in begun and has_a_group
    else:
        is_blocked = out.is_file() or work.is_file()
        is_ours = (MARKER in begun or not begun) and not is_blocked
    if Manifest.find(out):
        return
    if not is_ours:
        require_empty(out)
    with suppress(FileNotFoundError):  # another task has finished, and is clearing up
        (work / MARKER).mkdir(parents=True, exist_ok=True)


def trained_tokenizer(files: list[File], out: Path, settings: Settings, size: int) -> Tokenizer:
    """Train a BPE tokenizer, unless an earlier run of the same command has done so on the same files."""
    name = f"bpe-{size}"
    folder = out / UNFINISHED / f"bpe-{digest(size, settings.field, settings.member, identities(files))}"
    manifest = Manifest.find(out)
    if manifest:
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
        """`trained` says that the tokenizer was trained on these files."""
        self.out = out
        self.tokenizer = tokenizer
        self.settings = settings
        self.skip_bad = skip_bad
        if settings.shuffle:
            files = [files[number] for number in permutation(len(files), f"{settings.seed}/files")]
        self.parts = list(batched_by_size(files, lambda file: file.size, BYTES_PER_TOKEN * settings.shard_tokens))
        self._encoding_digest = digest(settings.identity, tokenizer.identity, tokenizer.eos_id, tokenizer.bos_id)
        # A trained tokenizer changes when a file is mended, although the command is the same.
        self._command_digest = digest(settings.identity, tokenizer.name) if trained else self._encoding_digest
        self._recipe = digest(self._encoding_digest, identities(files))

    def run(self, task: int, tasks: int, workers: int | None) -> Manifest | None:
        """Write this task's parts. Return the manifest, or None while other tasks' parts are missing."""
        manifest_path = self.out / MANIFEST
        try:
            if not manifest_path.exists():
                self._require_same_command()
                self._write_parts(range(task, len(self.parts), tasks), workers)
                self._finish()
        except FileNotFoundError:
            # If there is a manifest, another task has finished the job and removed the files that were in use here.
            if not manifest_path.exists():
                raise
        if not manifest_path.exists():
            return None
        manifest = Manifest.find(self.out)
        if manifest is None or manifest.recipe != self._recipe:
            require_empty(self.out)
        remove_partial_files(self.out)
        remove_partial_files(self.out / VALIDATION)
        shutil.rmtree(self.out / UNFINISHED, ignore_errors=True)
        return manifest

    def unfinished(self) -> list[int]:
        return [part for part in range(len(self.parts)) if not _is_finished(self._saved_groups(part))]

    def _require_same_command(self) -> None:
        for path in (self.out / UNFINISHED).glob(f"*/{GROUP_FILE.format('*')}"):
            if not path.parent.name.startswith(self._command_digest):
                raise UserError(
                    f"{self.out} holds unfinished shards made with other options or another tokenizer; "
                    "repeat that command, or remove the folder"
                )

    def _folder(self, part: int) -> Path:
        """The name depends on the part's own files, so that mending one file redoes only its part."""
        contents = digest(self._encoding_digest, part, identities(self.parts[part]))
        return self.out / UNFINISHED / f"{self._command_digest}-{contents}"

    def _saved_groups(self, part: int) -> list[ShardGroup]:
        folder = self._folder(part)
        groups = []
        with suppress(FileNotFoundError):
            for number in count():
                content = (folder / GROUP_FILE.format(number)).read_bytes()
                groups.append(ShardGroup.model_validate_json(content))
        return groups

    def _bytes_in(self, part: int) -> int:
        return sum(file.size for file in self.parts[part])

    def _write_parts(self, parts: range, worker_limit: int | None) -> None:
        remaining = [part for part in self.unfinished() if part in parts]
        total_bytes = sum(map(self._bytes_in, parts))
        remaining_bytes = sum(map(self._bytes_in, remaining))
        encode = partial(encode_records, self.tokenizer, self.settings)
        with (
            closing(Workers(encode, worker_limit or worker_count(remaining_bytes))) as workers,
            _progress_bar(total_bytes, done=total_bytes - remaining_bytes) as bar,
        ):
            for part in remaining:
                self._write_part(part, workers, bar)

    def _write_part(self, part: int, workers: Workers, bar: tqdm) -> None:
        """Carry on after the records that the part's saved groups have taken."""
        groups = self._saved_groups(part)
        folder = self._folder(part)
        folder.mkdir(exist_ok=True)
        records_taken = sum(group.records for group in groups)
        records = islice(self._records(part, bar), records_taken, None)
        outcomes = self._outcomes(records, workers)
        while not _is_finished(groups):
            number = len(groups)
            group = write_group(outcomes, folder, f"{part}-{number}", self.settings, self._on_bad)
            write_atomically(folder / GROUP_FILE.format(number), group.model_dump_json().encode())
            groups.append(group)

    def _records(self, part: int, bar: tqdm) -> Iterator[Record]:
        for file in self.parts[part]:
            end = bar.n + file.size
            yield from records_to_shard(file, self.settings, self.tokenizer, bar.update)
            bar.update(end - bar.n)  # not every byte of a file is read

    def _outcomes(self, records: Iterator[Record], workers: Workers) -> Iterator[Outcome]:
        dtype = encoded_dtype(self.tokenizer)
        batches = batched_by_size(records, _record_bytes, BATCH_BYTES)
        for results in workers.map(batches, size=lambda batch: sum(map(_record_bytes, batch))):
            for result in results:
                yield np.frombuffer(result, dtype) if isinstance(result, bytes) else result

    def _on_bad(self, error: BadRecord) -> None:
        if not self.skip_bad:
            raise UserError(f"{error}\nMend it, or pass --skip-bad, and run the command again")
        tqdm.write(f"skipped {error}", sys.stderr)

    def _finish(self) -> None:
        """If every part is finished, move the shards into place and write the manifests."""
        train = []
        validation = []
        skipped = 0
        for part in range(len(self.parts)):
            groups = self._saved_groups(part)
            if not _is_finished(groups):
                return
            folder = self._folder(part)
            for group in groups:
                train += [(folder, shard) for shard in group.train]
                validation += [(folder, shard) for shard in group.validation]
                skipped += group.skipped
        if not train:
            shutil.rmtree(self.out / UNFINISHED, ignore_errors=True)
            raise UserError("every document was held out; lower --held-out" if validation else NO_DOCUMENT)
        if validation:
            held_out = _move_shards(validation, self.out / VALIDATION)
            write_manifest(self.out / VALIDATION, held_out, self.tokenizer)
        shards = _move_shards(train, self.out)
        write_manifest(self.out, shards, self.tokenizer, self._recipe, skipped)


def _progress_bar(total: int, done: int) -> tqdm:
    """A job's log gets the bar only once a minute."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        total=total,
        initial=done,
        unit="B",
        unit_scale=True,
        leave=False,
        delay=0 if is_terminal else 60,
        mininterval=0.1 if is_terminal else 60,
        maxinterval=60,
    )


def _record_bytes(record: Record) -> int:
    """The name counts too, so that a batch of empty records still has an end."""
    return len(record.data) + len(record.where)


def _is_finished(groups: list[ShardGroup]) -> bool:
    return bool(groups) and groups[-1].is_last


def _move_shards(shards: list[tuple[Path, Shard]], out: Path) -> list[Shard]:
    """Move each shard out of its part's folder, and give it its final number."""
    out.mkdir(exist_ok=True)
    moved = []
    for number, (folder, shard) in enumerate(shards):
        tar = out / f"shard-{number:06d}.tar"
        index = out / f"shard-{number:06d}.index.npy"
        for name, path in ((shard.file, tar), (shard.index, index)):
            with suppress(FileNotFoundError):  # an interrupted run, or another task, has moved it
                (folder / name).replace(path)
        if tar.stat().st_size != shard.bytes:
            raise UserError(f"{tar} is not the shard that was written; remove {out}, and shard again")
        moved.append(shard.model_copy(update={"file": tar.name, "index": index.name}))
    return moved
