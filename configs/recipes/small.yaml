# The shape for CPU benchmarks.
model:
  vocab_size: 8192
  hidden_size: 256
  intermediate_size: 1024
  num_hidden_layers: 8
  num_attention_heads: 8
  num_key_value_heads: 8
  window: 2048
  dsrn: {stride: 4, state_dim: 128, half_life: [1, 4096]}
  moda: {depth_kv_heads: 2}
data: {train: python-stdlib, lanes: 4, chunk: 8192}
train: {steps: 200, precision: fp32}
optimizer: {lr: 2e-3, warmup_steps: 20}
eval: {every: 50, tokens: 65536}
checkpoint: {every: 50}
