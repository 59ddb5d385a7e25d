# A ReLU network that sorts vectors of 32 numbers into 10 classes.
model:
  name: mlp
data:
  name: vectors
  batch_size: 32
widths: [64, 128, 256, 512, 1024]
