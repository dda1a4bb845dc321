"""Training on DeepSpeed ZeRO. `job.train` is the entry point, and `loop` has the training loop."""
