"""Training on DeepSpeed ZeRO. `loop.train` is the way in."""
