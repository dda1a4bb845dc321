# The whole model: Qwen2-0.5B with DSRN and MoDA.
base: qwen2-0.5b-dsrn
model:
  moda: {depth_kv_heads: 2}
