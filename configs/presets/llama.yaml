# A two-block Llama that predicts the next byte of Python's language reference.
model:
  name: llama
data:
  name: text
  batch_size: 4
widths: [32, 64, 128, 256]
