"""`python -m benchmarks.calculated.rank RESULT CASE [key=value ...]`: prices one case, on the null GPU."""

import pickle
import pkgutil
import sys
import tempfile
from pathlib import Path

from benchmarks.calculated.cases import CASES
from longcarry.launch.runtime.environment import prepare_environment, quieten_deepspeed


def main(result: str, name: str, *overrides: str) -> None:
    prepare_environment()
    quieten_deepspeed()

    from benchmarks.speed.workload import ANY_DATA
    from longcarry.configs.load import load_config
    from longcarry.launch.engine.process_group import join
    from longcarry.launch.runtime.watchdog import Watchdog
    from tests.cuda import stand_ins
    from tests.cuda.sources import source_for

    stand_ins.for_values()
    stand_ins.for_other_ranks()
    case = CASES[name]
    work = pkgutil.resolve_name(f"benchmarks.calculated.{case.work}")
    with tempfile.TemporaryDirectory() as scratch:
        source = source_for(case.recipe, Path(scratch, "source"))
        # Naming the kernels makes it an error if one does not build. A portable one would otherwise take its place.
        config = load_config(case.recipe, [*ANY_DATA, *source, "train.kernels=triton", *case.keys, *overrides])
        with join(Watchdog(0, config.train.hang_minutes)) as ranks:
            price = work(config, ranks)
    Path(result).write_bytes(pickle.dumps(price))


if __name__ == "__main__":
    main(*sys.argv[1:])
