# Add five DSRN memories to the trained SmolLM2-135M, on a CPU: first they learn alone, then everything does.
model:
  init_from: HuggingFaceTB/SmolLM2-135M
  window: 64
  dsrn: {stride: 6, state_dim: 256, half_life: [1, 4096]}
data: {lanes: 8, chunk: 256}
train: {steps: 16, frozen_steps: 8, precision: fp32}
optimizer: {lr: 2e-4, warmup_steps: 2, backbone_lr: 5e-5, backbone_warmup_steps: 2}
eval: {every: 8, tokens: 4096}
