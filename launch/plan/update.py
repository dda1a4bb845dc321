"""The time that an update of the weights takes on the busiest rank, without its collectives."""

import math
from collections import Counter

from longcarry.launch.engine.settings import sums_locally
from longcarry.launch.optim.exchange import deal
from longcarry.launch.optim.muon import flops_for
from longcarry.launch.plan import rates
from longcarry.launch.plan.work import Parameter, Work

# The bytes that are read or written for each value of a rank's partition.
ADAMW = 38  # with the gradient's norm, and the cast to the working weights
MUON = 50  # the same, without the orthogonalisation
DEEPSPEEDS_OWN = 34  # what its step adds where `engine.update` does not replace it: copies, norms and overflow checks

LAUNCHES_FOR_A_SHAPE = 25  # to orthogonalise a stack of matrices


def update_seconds(work: Work) -> float:
    under_adamw = work.learning_values - work.muon_values
    traffic = (ADAMW * under_adamw + MUON * work.muon_values) / work.ranks
    partition = work.learning_values / work.ranks
    if not sums_locally(work.config):
        traffic += DEEPSPEEDS_OWN * partition
    if work.config.train.offload_optimizer:
        seconds = traffic / rates.HOST_MEMORY + (4 + work.width) * partition / rates.HOST_LINK
    else:
        seconds = traffic / rates.MEMORY
    zeroed = work.learning_values if work.config.train.zero_stage == 1 else partition
    seconds += rates.kernel_seconds(4 * zeroed)
    return seconds + max(_orthogonalising(share, work.width) for share in muon_shares(work))


def muon_shares(work: Work) -> list[list[Parameter]]:
    """The matrices that each rank orthogonalises."""
    matrices = [parameter for parameter in work.learning if parameter.muon]
    owners = deal([flops_for(matrix.shape) for matrix in matrices], work.ranks)
    shares: list[list[Parameter]] = [[] for _ in range(work.ranks)]
    for matrix, owner in zip(matrices, owners, strict=True):
        shares[owner].append(matrix)
    return shares


def _orthogonalising(matrices: list[Parameter], width: int) -> float:
    seconds = 0.0
    for shape, count in Counter(matrix.shape for matrix in matrices).items():
        flops = count * flops_for(shape)
        seconds += rates.kernel_seconds(0, flops, rates.LIBRARY_PRODUCTS[width], LAUNCHES_FOR_A_SHAPE)
        seconds += rates.kernel_seconds(3 * width * count * math.prod(shape))  # normalising them
    return seconds
