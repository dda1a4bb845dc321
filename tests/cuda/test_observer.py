"""The null GPU finds each kind of fault that it is there for. As a program, this file is a rank with those faults."""

import pytest

from tests.cuda.null_gpu import RTX_4090, longcarry


@pytest.mark.covering
def test_a_misaligned_pointer_a_wait_and_a_late_compilation_are_all_found(short_run):
    keys = ["train.steps=2", "data.lanes=2", "model.num_hidden_layers=4", "train.cuda_graph=false"]
    outcome = longcarry("train", "qwen2-0.5b-dsrn-moda", *short_run, *keys, entry="tests.cuda.test_observer")
    assert outcome.status == 0, outcome.output
    kinds = {fault.partition(":")[0] for fault in outcome.faults}
    assert kinds == {"misaligned pointer", "host wait inside a pass", "recompilation", "unproved kernel"}


def test_a_recipe_that_does_not_fit_its_card_fails(short_run):
    outcome = longcarry("train", "wyrm", *short_run, "train.steps=1", card=RTX_4090._replace(gib=10))
    assert outcome.status != 0 and "out of memory" in outcome.output


if __name__ == "__main__":
    from longcarry.configs.schema import Config
    from longcarry.launch.engine.engine import Engine
    from tests.cuda import rank
    from tests.cuda.stand_ins import around

    Engine._add_spacers = lambda engine: {}
    Config.evaluates = False

    @around(Engine, "backward")
    def look_at_the_loss(backward, engine, loss):
        loss.item()
        backward(engine, loss)

    rank.main()
