# Watch a memory learn, on a CPU. First: longcarry recall --out shards/recall
# The key lies 8 chunks behind its question or more, and attention reaches back 16 tokens.
model:
  vocab_size: 257
  hidden_size: 48
  intermediate_size: 96
  num_hidden_layers: 2
  num_attention_heads: 2
  num_key_value_heads: 2
  window: 8
  dsrn: {stride: 1, state_dim: 64, half_life: [1, 4096]}
data: {train: shards/recall, lanes: 16, chunk: 8, chunks_per_step: 24}
train: {steps: 500, micro_batch: 16, carry: exact, precision: fp32}
optimizer: {name: muon, lr: 5e-3, warmup_steps: 10, schedule: wsd, weight_decay: 0}
eval: {every: 50, recall: [64, 256]}
checkpoint: {every: 100}
