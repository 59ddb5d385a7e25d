# A ResNet with batch norm that sorts 3 x 8 x 8 images into 10 classes. Width is its channels.
model:
  name: resnet
data:
  name: images
  batch_size: 8
widths: [16, 32, 64, 128]
