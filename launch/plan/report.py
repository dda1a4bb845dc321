"""Forecasts as `longcarry check` prints them: one in full, or several in a table."""

from collections.abc import Iterator, Sequence

from longcarry.launch.plan.cluster import GB, GIB, Cluster
from longcarry.launch.plan.forecast import Forecast
from longcarry.launch.plan.memory import room_for_a_step
from longcarry.launch.plan.summary import layout_name
from longcarry.launch.plan.work import Work


def assumptions(cluster: Cluster, document: int) -> str:
    return (
        f"calculated, not measured, for documents of {document:,} tokens, on nodes of {cluster.gpus_per_node} H100s "
        f"with {_size(cluster.gpu_memory)} each\n"
        f"links: {cluster.inside / GB:g} GB/s inside a node, {cluster.between / GB:g} GB/s a GPU between nodes, and "
        f"{cluster.ring_across_nodes / GB:g} GB/s for a ring collective across nodes"
    )


def in_full(forecast: Forecast, cluster: Cluster) -> Iterator[str]:
    work = forecast.work
    if filler := _filler(work):
        rings = work.ranks // work.layout.split.ranks
        yield f"filler: {filler:.0%} of all rows; none if data.lanes is a multiple of {rings * work.layout.rows}"
    yield f"memory a GPU: {_size(sum(forecast.memory.values()))}"
    for part, size in forecast.memory.items():
        yield f"  {part:<22}{_size(size):>10}"
    if not forecast.fits:
        yield (
            f"  DOES NOT FIT in the {_size(room_for_a_step(work.config, cluster.gpu_memory))} that a step may take; "
            "use more GPUs, a smaller train.micro_batch, or train.activation_checkpointing=true"
        )
    yield f"traffic a step: {_size(forecast.traffic)} from each GPU"
    yield f"step: {_duration(forecast.step.total)}, or {forecast.tokens_per_second:,.0f} tokens/s"
    for part, seconds in forecast.step._asdict().items():
        if seconds:
            yield f"  {part.replace('_', ' '):<22}{_duration(seconds):>10}"
    yield f"efficiency: {forecast.efficiency:.1%} of one GPU's rate"
    if work.config.train.carry == "exact" and work.layout.split.chunks > 1:
        yield "  one GPU would run forward passes for train.carry=exact that context parallelism saves"
    yield f"all steps: {_figure(forecast.hours)} hours, or {_figure(forecast.gpu_hours)} GPU-hours"
    yield f"checkpoint: up to {_size(forecast.disk.each)}"
    yield disk_line(forecast)
    yield f"a save stalls: {_duration(forecast.stall.usual)}, and a job's first {_duration(forecast.stall.first)}"


def disk_line(forecast: Forecast) -> str:
    disk = forecast.disk
    return (
        f"disk: up to {_size(disk.total)} for checkpoints: {disk.kept} kept, {disk.milestones} milestones, and "
        f"{disk.being_written} being written"
    )


def table(forecasts: Sequence[Forecast]) -> Iterator[str]:
    """One row for each number of GPUs."""
    rows = [_cells(forecast) for forecast in forecasts]
    headings = {heading: heading for heading in rows[0]}
    widths = {heading: max(len(row[heading]) for row in (headings, *rows)) for heading in headings}
    for row in (headings, *rows):
        yield "  ".join(cell.rjust(widths[heading]) for heading, cell in row.items())


def _cells(forecast: Forecast) -> dict[str, str]:
    work = forecast.work
    memory = _size(sum(forecast.memory.values()))
    return {
        "GPUs": f"{work.ranks:,}",
        "layout": layout_name(work.config.train, work.layout),
        "passes": f"{work.passes} of [{work.layout.rows}, {work.length}]",
        "filler": f"{_filler(work):.0%}",
        "memory": memory if forecast.fits else f"{memory} DOES NOT FIT",
        "step": _duration(forecast.step.total),
        "efficiency": f"{forecast.efficiency:.1%}",
        "GPU-hours": _figure(forecast.gpu_hours),
        "save": _duration(forecast.stall.usual),
    }


def _filler(work: Work) -> float:
    """Its share of all rows."""
    layout = work.layout
    rings = work.ranks // layout.split.ranks
    return 1 - work.config.data.lanes / (rings * len(layout.groups) * layout.rows)


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.5 else f"{number:.3g}"


def _duration(seconds: float) -> str:
    return f"{_figure(seconds)} s" if seconds >= 1 else f"{_figure(1000 * seconds)} ms"


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"
