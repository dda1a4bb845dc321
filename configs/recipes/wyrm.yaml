# MoDA's published shape, without DSRN. The vocabulary fits Qwen2's tokenizer; set it to fit yours.
model:
  vocab_size: 151936
  hidden_size: 640
  intermediate_size: 2560
  num_hidden_layers: 14
  num_attention_heads: 20
  num_key_value_heads: 20
  window: 512
  moda: {depth_kv_heads: 4, softcap: 15}
data: {lanes: 128, chunk: 2048}
train: {steps: 20000, micro_batch: 8}
optimizer: {name: muon, lr: 1e-3, warmup_steps: 500}
