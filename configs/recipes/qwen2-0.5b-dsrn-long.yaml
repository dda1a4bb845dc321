# The hybrid, with a gradient that reaches across 131,072 tokens of each lane. 4M tokens a step.
base: qwen2-0.5b-dsrn
data: {lanes: 32, chunks_per_step: 16}
train: {steps: 5000, carry: exact}
optimizer: {warmup_steps: 200}
eval: {recall: [4096, 32768]}
