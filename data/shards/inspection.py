"""What a corpus holds, and whether all of it is intact."""

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tqdm import tqdm

from longcarry.configs.errors import UserError
from longcarry.data.files.remote import CONNECTIONS
from longcarry.data.files.storage import BLOCK, File
from longcarry.data.formats.tars import check_headers
from longcarry.data.shards.corpus import Corpus, Span
from longcarry.data.shards.external import ExternalCorpus
from longcarry.data.shards.manifest import END, OFFSET, Manifest, Shard

BINS, BAR = 48, 40


def summary_line(manifest: Manifest, unit: str = "documents", about: str = "") -> str:
    tokenizer, skipped = manifest.tokenizer, f"; {manifest.skipped:,} bad records skipped" * bool(manifest.skipped)
    return (
        f"{manifest.documents:,} {unit}, {about}{manifest.tokens:,} tokens, {len(manifest.shards):,} shards; "
        f"tokenizer {tokenizer.name}, vocabulary {tokenizer.vocab_size:,}, EOS {tokenizer.eos_id:,}{skipped}"
    )


def describe(corpus: Corpus) -> Iterator[str]:
    """From the indexes alone. Lengths count the EOS."""
    unit, about = "windows" if corpus.is_packed else "documents", "about " * corpus.holds_text
    yield summary_line(corpus.manifest, unit, about)
    if isinstance(corpus, ExternalCorpus):
        content = "text" if corpus.holds_text else "token ids"
        yield f"read as {unit} of {content}, from .{corpus.reading.choice.kind} members"
    documents, tokens, longest = np.zeros(BINS), np.zeros(BINS), 0
    for shard in corpus.manifest.shards:
        lengths = _lengths(corpus, shard).clip(1, 2**BINS - 1)
        bins, longest = np.log2(lengths).astype(int), max(longest, int(lengths.max()))
        documents += np.bincount(bins, minlength=BINS)
        tokens += np.bincount(bins, lengths, BINS)
    yield f"length: mean {about}{tokens.sum() / documents.sum():,.0f}, longest {about}{longest:,}"
    yield f"{'length':>27}{unit:>15}  share of the tokens"
    used = np.flatnonzero(documents).tolist()
    for power in range(used[0], used[-1] + 1):
        bounds, bar = f"{2**power:,} to {2 ** (power + 1) - 1:,}", "#" * round(BAR * tokens[power] / tokens.max())
        yield f"{bounds:>27}{documents[power]:>15,.0f}  {tokens[power] / tokens.sum():>6.1%} {bar}".rstrip()


def _lengths(corpus: Corpus, shard: Shard) -> np.ndarray:
    return np.diff(corpus.index(shard)[END], prepend=0)


def find_damage(corpus: Corpus, quick: bool) -> list[str]:
    """The first fault of each shard that has one. Reads everything; if `quick`, finds only missing and cut files."""

    def check(shard: Shard) -> str | None:
        try:
            corpus.prepare_shard(shard)
            if not quick:
                _check(corpus, shard)
        except UserError as error:
            return str(error)
        return None

    corpus.tokenizer_files()
    shards = corpus.manifest.shards
    with ThreadPoolExecutor(CONNECTIONS if corpus.is_remote else 2) as threads:
        faults = tqdm(threads.map(check, shards), total=len(shards), unit=" shards", disable=None, leave=False)
        return list(filter(None, faults))


def _check(corpus: Corpus, shard: Shard) -> None:
    index, lengths = corpus.index(shard), _lengths(corpus, shard)
    if zlib.crc32(index.data) != shard.index_crc32 or lengths.sum() != shard.tokens:
        raise UserError(f"{corpus.index_path_of(shard)} is damaged, or the manifest is: they do not agree")
    firsts = np.flatnonzero(np.diff(index[OFFSET] // BLOCK, prepend=-1)).tolist()
    for first, stop in zip(firsts, [*firsts[1:], shard.documents], strict=True):
        corpus.checked(Span(shard, first, index[:, first:stop], lengths[first:stop]))
    if (file := File(corpus.path_of(shard), shard.bytes, "")).kind == ".tar":
        check_headers(file)  # training does not read them, but other tools do
