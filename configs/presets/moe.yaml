# A two-block Llama with four experts a block that predicts the next byte of Python's language reference.
model:
  name: moe
data:
  name: text
  batch_size: 4
widths: [32, 64, 128, 256]
sweep:
  base_width: 128
  batch_size: 8
  seeds: 1
  warmup: 0.3
