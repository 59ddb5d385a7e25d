"""Every tolerance of the judge, with its reason. Other files compare only with these."""

from typing import NamedTuple

# Exponents of width.

GROWTH = 0.2
"""Above this, anything is a fault. A measured exponent within this of another is taken for it."""
VANISHING = -0.4
"""Below this, an update or an init is a fault. Small correct models lean below zero."""
SAME = 0.1
"""Exponents that are known exactly, a setting's or a twin's, are equal if closer than this."""
TRACE = 0.05
"""Along a twin's forward pass, a smaller power is rounding, which many layers may add up."""
PLAIN = 0.03
"""An exact exponent this near to a half or a quarter is reported as that."""
FINEST = 0.01
"""No exponent is told apart more finely than this."""
HALFWAY = 0.25
"""Between no mistake and the commonest, which is half a power."""
UNEVEN_ROWS = 0.3
"""The rows of one tensor's update may depart from the whole by this much, through flipped signs."""
ALIGNMENT = 0.35
"""The allowance where terms with random signs, which add up in quadrature, have yet to align."""
WHOLE_POWER = 0.75
"""Beyond the half power that random signs can explain."""
BEYOND_A_MULTIPLIER = 1.25
"""No output falls faster than 1/width in muP, not even that of a module which is a multiplier."""
BEND = 1.32
"""The factor by which rounded inner sizes may move a setting off its power law: 2 ** 0.4."""
LEAST_SIZES, LEAST_SPAN = 3, 4
"""A fit needs so many sizes for an interval, over this ratio to tell noise from half a power."""
LEAST_PACE = -VANISHING
"""On a joint path, a size that grows as a lower power of the keys would hide a fault."""

# Shares.

NEAR = 0.1
"""The share from which one term matters beside another: epsilon, decay, a bias or a floor."""
SWAMPING = 0.3
"""The share of a gradient from which epsilon holds an update back."""
FELT = 0.01
"""Below this share of the first gradients, epsilon can only hold back layers behind a tiny init."""
LEAST_MOVEMENT = 0.01
"""Outputs that change by less than this share have not trained."""
BLOW_UP = 1000
"""A loss that grows by this factor has diverged, finite or not."""
MOST = 0.95
"""The share of rows that must fit. A flipped ReLU or a rerouted token spoils the others."""
SPARSE = 0.8
"""A matrix with a smaller share of nonzero entries hides what lies behind its zeros."""
NEARLY_DOUBLE = 1.9
"""A row that grows so when one term is doubled holds little but that term."""
SAME_PART = 1.5
"""Pieces of a fused matrix within so many sampling errors of its largest have that one's init."""
SIDEWAYS = 0.1
"""An update whose cosine with the gradient is below this has been turned by momentum."""

# Rounding.

ROUNDING = 2e-7
"""An update this far below its layer's output is lost in fp32."""
SUMMED_ROUNDING = 100 * ROUNDING
"""The same for a sum of many terms, such as a gradient."""
NORM_ROUNDING = 10 * ROUNDING
"""The share by which fp32 moves the norm of a weight that is put back on its sphere."""
SUMMED = 20
"""A scalar gain's gradient is one sum over a layer, with so many times an entry's error."""
LOSS_ROUNDING = 1e-5
"""The share by which a twin's loss may differ in fp32. A flipped ReLU does not change a loss."""
IDENTICAL = 1e-4
"""Numbers that differ by less than this share came from one formula, not from two draws."""
SAME_DIRECTION = 1e-3
"""Updates that are this near to parallel need no look at their rows."""
BF16_ROUNDING = 2**-8.5
"""Half a unit in the last place of a typical bf16 weight. A smaller step leaves it as it is."""
RESOLUTION = 8
"""An update of fewer units in the last place than this is mostly rounding."""
QUANTIZED = 0.2
"""The share by which a product in fp8 or fp4 may depart from the same in fp32."""


class Precision(NamedTuple):
    """The relative differences that rounding may leave between a twin and its narrow model.

    Attributes:
        activation: In the shape of any activation's distribution.
        output: The same in the model's first outputs, which every layer's rounding has reached.
        misfit: In a row or column of a gradient.
        floor: Rows this far below their tensor's typical one are taken for rounding.
        noise: The same for a whole gradient, beside the model's largest.
    """

    activation: float
    output: float
    misfit: float
    floor: float
    noise: float

    @property
    def whole_misfit(self) -> float:
        """A gradient that fits so well as a whole cannot misfit in a row above the floor."""
        return self.misfit * self.floor / 5

    @property
    def update_floor(self) -> float:
        """An optimizer enlarges rounding, so a row's update counts only well above the floor."""
        return 10 * self.floor


FULL = Precision(activation=1e-3, output=2e-3, misfit=0.05, floor=3e-4, noise=SUMMED_ROUNDING)
HALF = Precision(activation=3e-2, output=5e-2, misfit=0.3, floor=0.1, noise=2e-2)
"""For bf16, fp16 and TF32."""

# Chance.

UNLUCKY_DRAW = 1e-5
"""The chance that one tensor's init is drawn further from its size than is allowed."""
CLEAR_MEAN = 5
"""So many standard errors from zero, the mean of a matrix's entries is no accident."""
LASTING_SAMPLES = 3
"""In a watched run, a measured shift must last so long. One batch can move any exponent."""
FALSE_ALARMS = 0.01
"""The chance that any sample of any tensor of a long, correct run strays beyond its limit."""
