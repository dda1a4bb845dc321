# Add five DSRN memories to the trained SmolLM2-135M, on a CPU: first they learn alone, then everything does.
model:
  init_from: HuggingFaceTB/SmolLM2-135M
  window: 128
  dsrn: {stride: 6, state_dim: 256, half_life: [1, 4096]}
data: {lanes: 2, chunk: 512}
train: {steps: 30, frozen_steps: 15, precision: fp32}
optimizer: {lr: 1e-3, warmup_steps: 3, backbone_lr: 3e-5, backbone_warmup_steps: 3}
eval: {every: 15, tokens: 4096}
