# Qwen2-0.5B with six DSRN memories. 1M tokens a step.
model:
  vocab_size: 151936
  hidden_size: 896
  intermediate_size: 4864
  num_hidden_layers: 24
  num_attention_heads: 14
  num_key_value_heads: 2
  rope_theta: 1e6
  eos_token_id: 151643
  window: 2048
  dsrn: {stride: 4, state_dim: 512, half_life: [1, 4096]}
data: {lanes: 128, chunk: 8192}
train: {steps: 20000, micro_batch: 2}
optimizer: {name: muon, lr: 6e-4, warmup_steps: 500}
