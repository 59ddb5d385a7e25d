"""The tolerances of the judge. Those of the first group are exponents of width."""

GROWTH = 0.2
"""Above this, anything is a fault. A measured exponent within this of another is taken for it."""
VANISHING = -0.4
"""Below this, an update or an init is a fault. Activations may shrink in a correct model."""
SAME = 0.1
"""Exponents that are known exactly, a setting's or a twin's, are equal if closer than this."""
HALFWAY = 0.25
"""Between no mistake and the commonest, which is half a power."""
ALIGNMENT = 0.35
"""The allowance where terms with random signs, which add up in quadrature, have yet to align."""
WHOLE_POWER = 0.75
"""Beyond the half power that random signs can explain."""

NEAR = 0.1
"""The share from which one term matters beside another: epsilon, weight decay or a bias."""
SWAMPING = 0.3
"""The share of a gradient from which epsilon holds an update back."""
ROUNDING = 2e-7
"""An update this far below its layer's output is lost in fp32. A gradient sums a hundred such."""

LASTING_SAMPLES = 3
"""In a watched run, a measured shift must last so long. One batch can move any exponent."""
FALSE_ALARMS = 0.01
"""The chance that any sample of any tensor of a long, correct run strays beyond its limit."""
