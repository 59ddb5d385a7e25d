# A transformers architecture, named by model.config. The data follow from what the model reads.
model:
  name: hf
data:
  batch_size: 4
widths: []  # four that fit the architecture's heads
