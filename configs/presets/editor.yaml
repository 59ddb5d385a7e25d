# A hypernetwork that reads one text and edits a small frozen GPT's hidden states on the next.
model:
  name: editor
data:
  name: text
  batch_size: 8
widths: [16, 32, 64, 128, 256]
sweep:
  widths: [16, 32, 64, 128]
  seeds: 1
  warmup: 0.3
