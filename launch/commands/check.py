"""Check a config and its data without a GPU, and show what `train` would do and take."""

import argparse

from longcarry.configs.errors import UserError
from longcarry.data.loader.layout import layout_of
from longcarry.launch.arguments import (
    add_amend,
    add_config,
    add_trust_code,
    positive,
    positive_list,
    positive_number,
    read_config,
)
from longcarry.launch.plan.cluster import GB, GIB, Cluster
from longcarry.launch.plan.rates import DOCUMENT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_amend(parser)
    add_trust_code(parser)
    explanation = "in the whole job (1); several, as in 8,64,512, give a table"
    parser.add_argument("--gpus", metavar="N", type=positive_list, default=[1], help=explanation)

    usual = Cluster()
    assumed = parser.add_argument_group("what the calculated figures assume")
    for name, unit, kind, default, explanation in (
        ("--gpus-per-node", "N", positive, usual.gpus_per_node, "GPUs in each node"),
        ("--gpu-memory", "GIB", positive_number, usual.gpu_memory / GIB, "the usable memory of each GPU"),
        ("--link-inside", "GB/S", positive_number, usual.inside / GB, "each GPU's link within its node"),
        ("--link-between", "GB/S", positive_number, usual.between / GB, "each GPU's link to other nodes"),
        ("--document", "TOKENS", positive, DOCUMENT, "the length of every document"),
    ):
        assumed.add_argument(name, metavar=unit, type=kind, default=default, help=f"{explanation} (%(default)g)")
    explanation = "a ring collective's bus bandwidth across nodes (all links between them, up to --link-inside)"
    assumed.add_argument("--link-ring", metavar="GB/S", type=positive_number, help=explanation)


def run(options: argparse.Namespace) -> None:
    if any(word.isdigit() for word in options.overrides):
        raise UserError("put commas between several numbers of GPUs, as in --gpus 8,64,512")
    config = read_config(options.config, options.overrides, options.trust_code, needs_data=False)
    config.model.require_code_has_run()
    for ranks in options.gpus:
        layout_of(config, 0, ranks)  # which refuses a number that cannot share the lanes, before the slow import

    from longcarry.launch.checking import check

    check(config, options.gpus, _cluster(options), options.document, options.amend)


def _cluster(options: argparse.Namespace) -> Cluster:
    return Cluster(
        gpus_per_node=options.gpus_per_node,
        gpu_memory=options.gpu_memory * GIB,
        inside=options.link_inside * GB,
        between=options.link_between * GB,
        ring=options.link_ring and options.link_ring * GB,
    )
