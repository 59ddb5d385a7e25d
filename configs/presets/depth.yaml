# A GPT that grows deeper under CompleteP. The control is plain muP: its branches are not scaled.
preset: gpt
parametrization: completep
control:
  parametrization: mup
axis: depth
widths: [32]
depths: [2, 4, 8, 16, 32]
sweep:
  base_width: 32
  depths: [2, 4, 8, 16]
