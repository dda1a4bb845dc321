"""Corpora of billions of tokens, which have indexes and no shards, and what lanes read of them."""

import numpy as np

from longcarry.data.loader.lanes import Lane
from longcarry.data.loader.mixture import Mixture, Part
from longcarry.data.loader.replay import IndexOnlyCorpus
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.manifest import END, Manifest, Shard
from longcarry.data.tokenizer import BYTES


class SimulatedCorpus(Corpus):
    def __init__(self, lengths, lanes, documents_a_shard=1000):
        self.indexes = {}
        shards = []
        for first in range(0, len(lengths), documents_a_shard):
            ends = np.cumsum(np.maximum(2, lengths[first : first + documents_a_shard]).astype(np.int64))
            name = str(len(shards))
            self.indexes[name] = np.stack([ends] * 3)
            shards.append(Shard(file=name, index=name, bytes=0, documents=len(ends), tokens=ends[-1], index_crc32=0))
        super().__init__("simulated", lanes, Manifest.model_validate({"tokenizer": BYTES._asdict(), "shards": shards}))

    def index(self, shard):
        return self.indexes[shard.index]


def simulated_corpus(lengths, lanes):
    return IndexOnlyCorpus(SimulatedCorpus(np.array(lengths), lanes))


def books(count):
    """Lengths: a mean of 110,000 tokens, and one in a thousand over a million."""
    return np.random.default_rng(count).lognormal(11.2, 0.9, count)


def mixed(*corpora_and_shares):
    return Mixture(tuple(Part(str(number), *part) for number, part in enumerate(corpora_and_shares)))


def follow(mixture, lanes, tokens, seed=0, branch=None):
    """By source: the share of repeats among its tokens, and how many of its starts lay inside a document.

    `branch` takes a lane at its end, and returns a lane that reads as many tokens again.
    """
    read = [[] for _ in mixture.parts]
    inside = [0] * len(mixture.parts)

    def note(lane):
        for reader, excerpt, first, size, is_start in lane.advance(tokens):
            span = excerpt.span
            column = excerpt.number - span.first
            begin = int(span.shard.index) * 2**40 + span.columns[END, column] - span.tokens[column] + first
            read[lane.readers.index(reader)].append((begin, begin + size))
            inside[lane.readers.index(reader)] += is_start and first > 0

    for number in range(lanes):
        lane = Lane(mixture, number, lanes, seed)
        note(lane)
        if branch:
            note(branch(lane))
    return [_repeated(pieces) for pieces in read], inside


def _repeated(pieces):
    begins, ends = np.array(sorted(pieces)).T
    covered = np.maximum.accumulate([0, *ends[:-1]])
    return 1 - np.maximum(0, ends - np.maximum(begins, covered)).sum() / (ends - begins).sum()
