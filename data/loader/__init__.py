"""The data loader, which turns shards into a step's micro-batches.

`samplers` decides which spans each lane reads, and `mixture_schedule` when it reads which source. `lanes` packs the
documents end to end, and `batches` cuts the lanes into micro-batches.
"""
