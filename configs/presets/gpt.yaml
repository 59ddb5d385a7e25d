# A two-block GPT that predicts the next byte of Python's language reference.
model:
  name: gpt
data:
  name: text
  batch_size: 4
widths: [16, 32, 64, 128, 256]
