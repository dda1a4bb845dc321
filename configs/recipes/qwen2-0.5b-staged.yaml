# Add six DSRN memories to the trained Qwen2-0.5B: first they learn alone, then everything does. 1M tokens a step.
model:
  init_from: Qwen/Qwen2-0.5B
  window: 2048
  dsrn: {stride: 4, state_dim: 512, half_life: [1, 4096]}
data: {lanes: 32, chunk: 8192, chunks_per_step: 4}
train: {steps: 5000, frozen_steps: 500, micro_batch: 2, carry: exact}
optimizer: {lr: 3e-4, warmup_steps: 50, backbone_lr: 2e-5, backbone_warmup_steps: 200}
eval: {every: 250, recall: [1024, 8192]}
