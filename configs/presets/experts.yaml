# A one-block Llama with more and more experts, half of which run on a token, behind sigmoid gates.
preset: moe
model:
  options: {depth: 1, sparsity: 2, sigmoid: true}
axis: experts
widths: [32]
experts: [2, 4, 8, 16]
sweep:
  base_width: 32
