"""Describe what a corpus holds, and check that all of it is intact, for `longcarry inspect`."""

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from tqdm import tqdm

from longcarry.configs.errors import UserError
from longcarry.data.files.remote import CONNECTIONS
from longcarry.data.files.storage import BLOCK, File
from longcarry.data.formats.tar_members import check_headers
from longcarry.data.shards.corpus import Corpus, Span
from longcarry.data.shards.external import ExternalCorpus
from longcarry.data.shards.manifest import END, OFFSET, Manifest, Shard

BINS = 48  # in the histogram of lengths, one for each power of two
BAR_WIDTH = 40  # characters


def summary_line(manifest: Manifest, unit: str = "documents", about: str = "") -> str:
    tokenizer = manifest.tokenizer
    line = (
        f"{manifest.documents:,} {unit}, {about}{manifest.tokens:,} tokens, {len(manifest.shards):,} shards; "
        f"tokenizer {tokenizer.name}, vocabulary {tokenizer.vocab_size:,}, EOS {tokenizer.eos_id:,}"
    )
    if manifest.skipped:
        line += f"; {manifest.skipped:,} bad records skipped"
    return line


def describe(corpus: Corpus) -> Iterator[str]:
    """Yield the counts and a histogram of lengths, from the indexes alone. A length counts the EOS."""
    unit = "windows" if corpus.is_packed else "documents"
    about = "about " if corpus.holds_text else ""
    yield summary_line(corpus.manifest, unit, about)
    if isinstance(corpus, ExternalCorpus):
        content = "text" if corpus.holds_text else "token ids"
        yield f"read as {unit} of {content}, from .{corpus.decoding.choice.kind} members"

    documents, tokens, longest = _histogram(corpus)
    yield f"length: mean {about}{tokens.sum() / documents.sum():,.0f}, longest {about}{longest:,}"
    yield f"{'length':>27}{unit:>15}  share of the tokens"
    used = np.flatnonzero(documents).tolist()
    for power in range(used[0], used[-1] + 1):
        bounds = f"{2**power:,} to {2 ** (power + 1) - 1:,}"
        share = tokens[power] / tokens.sum()
        bar = "#" * round(BAR_WIDTH * tokens[power] / tokens.max())
        yield f"{bounds:>27}{documents[power]:>15,.0f}  {share:>6.1%} {bar}".rstrip()


def _histogram(corpus: Corpus) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the documents and the tokens in each bin, and the length of the longest document."""
    documents = np.zeros(BINS)
    tokens = np.zeros(BINS)
    longest = 0
    for shard in corpus.manifest.shards:
        lengths = _lengths(corpus, shard).clip(1, 2**BINS - 1)
        bins = np.log2(lengths).astype(int)
        documents += np.bincount(bins, minlength=BINS)
        tokens += np.bincount(bins, weights=lengths, minlength=BINS)
        longest = max(longest, int(lengths.max()))
    return documents, tokens, longest


def _lengths(corpus: Corpus, shard: Shard) -> np.ndarray:
    return np.diff(corpus.index(shard)[END], prepend=0)


def find_damage(corpus: Corpus, quick: bool) -> list[str]:
    """Read everything, and return the first fault of each damaged shard. `quick` finds only missing and cut files."""

    def first_fault(shard: Shard) -> str | None:
        try:
            corpus.prepare_shard(shard)
            if not quick:
                _check_contents(corpus, shard)
        except UserError as error:
            return str(error)
        return None

    corpus.tokenizer_files()  # this raises if they are damaged
    shards = corpus.manifest.shards
    with ThreadPoolExecutor(CONNECTIONS if corpus.is_remote else 2) as threads:
        faults = tqdm(threads.map(first_fault, shards), total=len(shards), unit=" shards", disable=None, leave=False)
        return [fault for fault in faults if fault]


def _check_contents(corpus: Corpus, shard: Shard) -> None:
    index = corpus.index(shard)
    lengths = _lengths(corpus, shard)
    if zlib.crc32(index.data) != shard.index_crc32 or lengths.sum() != shard.tokens:
        raise UserError(f"{corpus.index_path_of(shard)} is damaged, or the manifest is: they do not agree")
    # The documents that begin in one block of the file are read together.
    blocks = index[OFFSET] // BLOCK
    first_in_block = np.flatnonzero(np.diff(blocks, prepend=-1)).tolist()
    for first, stop in pairwise([*first_in_block, shard.documents]):
        corpus.read_checked(Span(shard, first, index[:, first:stop], lengths[first:stop]))
    file = File(corpus.path_of(shard), shard.bytes, version="")
    if file.kind == ".tar":
        check_headers(file)  # training does not read the headers, but other tools do
