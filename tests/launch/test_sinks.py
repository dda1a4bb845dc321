"""What becomes of a metric that a user adds."""

from contextlib import closing

from longcarry.launch.monitoring.sinks import Metrics
from tests.launch.ranks import board_points, column, metrics

TAGS = {
    "clipped": "train/clipped",
    "grad/embedding": "grad/embedding",
    "grad/norm/head": "grad_norm/head",
    "gru/gate/3": "gru_gate/layer_03",
    "data/tokens/2024": "data_tokens/2024",
}


def test_a_metric_of_any_name_reaches_the_file_and_tensorboard(tmp_path):
    added = {name: float(number) for number, name in enumerate(TAGS)}
    with closing(Metrics(tmp_path, resumed=0, steps=1)) as sink:
        sink.log(1, {"loss": 1.0, "tokens_per_s": 1.0, "skipped": 0} | added)
    for name, tag in TAGS.items():
        assert column(metrics(tmp_path), name) == [added[name]]
        assert board_points(tmp_path, tag) == [(1, added[name])]
