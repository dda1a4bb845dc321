"""Whether each memory is alive, from a step's measurements."""

from collections.abc import Mapping

COLUMNS = ("h_norm", "c_norm", "half_life", "read_out")
LEAST_READ_OUT = 1e-3  # of the residual stream; bf16 rounds away less
LEAST_NORM = 1e-3
LEAST_HALF_LIFE = 2.0


def vitals(values: Mapping[str, float]) -> list[str]:
    lines = []
    for layer in (key.rpartition("/")[2] for key in values if key.startswith("dsrn/h_norm/")):
        h, c, half_life, read_out = (values[f"dsrn/{column}/{layer}"] for column in COLUMNS)
        healthy = {
            "its state is empty": min(h, c) >= LEAST_NORM,
            "it forgets at once": half_life >= LEAST_HALF_LIFE,
            "it is not read": read_out >= LEAST_READ_OUT,
        }
        faults = [fault for fault, absent in healthy.items() if not absent]
        lines.append(
            f"memory after layer {layer}: |h| {h:.3g}, |c| {c:.3g}, half-life {half_life:.3g} tokens, "
            f"read-out {read_out:.2%} of the stream: {'NOT ALIVE: ' + ', '.join(faults) if faults else 'alive'}"
        )
    for path in ("linear", "depth"):
        if blends := [abs(value) for key, value in values.items() if key.startswith(f"moda/{path}_blend/")]:
            verdict = "alive" if max(blends) >= LEAST_READ_OUT else "NOT ALIVE: it is not read"
            lines.append(f"MoDA's {path} path: mean blend {min(blends):.2%} to {max(blends):.2%} by layer: {verdict}")
    return lines
