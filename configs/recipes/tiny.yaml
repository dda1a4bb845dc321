# A first run, offline, on a CPU: about 1M parameters on the bytes of Python's standard library.
model:
  vocab_size: 257
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 2
  window: 64
  dsrn: {stride: 2, state_dim: 64, half_life: [1, 4096]}
  moda: {depth_kv_heads: 2}
data: {train: python-stdlib, lanes: 8, chunk: 256}
train: {steps: 200, micro_batch: 8, precision: fp32}
optimizer: {name: muon, lr: 3e-3, warmup_steps: 20}
eval: {every: 50, tokens: 16384}
checkpoint: {every: 100}
