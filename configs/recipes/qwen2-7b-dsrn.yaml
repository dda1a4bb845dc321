# Qwen2-7B with seven DSRN memories, for many nodes. 4M tokens a step.
base: qwen2-0.5b-dsrn
model:
  vocab_size: 152064
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  tie_word_embeddings: false
data: {lanes: 512}
train: {steps: 50000, micro_batch: 2, activation_checkpointing: true}
optimizer: {name: adamw, lr: 3e-4, warmup_steps: 2000}  # Muon has not been tried at this size
checkpoint: {every: 250}
