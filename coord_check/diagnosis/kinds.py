"""Every kind of finding: how much it weighs, what was seen, and what to change.

In the text, ``axis`` and ``plural`` name the axis; ``size`` and ``effect`` follow the error's sign.
A finding that has fixes in numbers gives those before the advice here.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import partial


class Severity(Enum):
    FAULT = "It fails the check."
    OUTCOME = "It fails the check, and explains nothing else."
    BLOCKER = "Nothing could be judged."
    OBSTACLE = "It stands in the way of a pass."
    WARNING = "It does not change the verdict."
    EXEMPTION = "A name needs no verdict."


@dataclass(frozen=True, eq=False)
class Kind:
    """
    Attributes:
        label: What users read and waive. Kinds that differ only in their wording share one.
        stands: One method does not answer it where the other has found it.
        is_chance: It says only that the runs are too noisy.
        has_both_signs: Too large and too small are one mistake.
        supersedes: The warnings that it makes redundant.
    """

    severity: Severity
    label: str
    summary: str
    advice: str = ""
    stands: bool = False
    is_chance: bool = False
    is_waivable: bool = True
    has_both_signs: bool = False
    supersedes: tuple[Kind, ...] = ()


_fault, _outcome = partial(Kind, Severity.FAULT), partial(Kind, Severity.OUTCOME)
_blocker, _obstacle = partial(Kind, Severity.BLOCKER), partial(Kind, Severity.OBSTACLE)
_warning, _exemption = partial(Kind, Severity.WARNING), partial(Kind, Severity.EXEMPTION)

# Warnings

WIDTHS_MAY_PART = _warning(
    "widths-may-part",
    "The {plural} may part between steps {before} and {t}: the {what} no longer scales with "
    "{axis} as it did.",
    "It could be chance. Sample more often, or add a seed or a larger {axis}.",
)
DECAY_CHANGES = _warning(
    "decay-changes-with-width",
    "Learning rate x decay, the shrinkage in each step, changes with width. That only shows in "
    "long runs.",
    "Unless that is your convention, multiply weight_decay by whatever its learning rate is "
    "divided by.",
)
EVAL_MODE_SCALE = _warning(
    "eval-mode-scale",
    "The output scales differently with {axis} in eval mode, or without targets, than in training.",
    "Apply the same multipliers in every branch of `forward`.",
)
EPSILON_NEAR_GRADIENT = _warning(
    "epsilon-near-gradient",
    "Epsilon is close to the gradient in the widest model, and will swamp it in wider ones.",
    "Lower eps, or divide it by width/base.",
)
FIXED_INNER_SIZE = _warning(
    "fixed-inner-size",
    "Some inner layers have an output size that does not grow with width.",
    "That is right for fixed K/V heads or a low-rank adapter. If it should grow, as an MLP's "
    "size should, make it: rules go by which sizes grow.",
)
BIAS_BEHIND_MULTIPLIER = _warning(
    "bias-behind-multiplier",
    "A bias is scaled down along with its layer's weight, so it stops learning in wide models.",
    "Apply the multiplier to the layer's input, or drop the bias.",
)
READOUT_STARTS_SMALL = _warning(
    "readout-init",
    "The readout starts too small in wide models.",
    "Adam makes up for it, and SGD does not. Its standard deviation times its multiplier should "
    "fall as 1/width, or be zero.",
)
PART_STARTS_SMALL = _warning(
    "hidden-init",
    "Some rows of a fused matrix start smaller than the rest in wide models.",
    "That tends to a zero init of those rows. Unless it is meant, give all rows one rule.",
)
UNCOPIED_INIT = _warning(
    "vector-init",
    "Parameters that pass through a function such as exp start from other values in wide models, "
    "as Mamba's decays do with more heads. The twin used the narrow model's.",
    "Draw them from the same range at every width.",
)
SCHEDULE_FLOOR = _warning(
    "rates-overwritten",
    "The schedule moves the groups' learning rates towards one shared value, as eta_min or one "
    "max_lr does, so training leaves muP as it nears that value.",
    "Make that value a multiple of each group's own learning rate, as LambdaLR can.",
)
CLIPPING_CHANGES = _warning(
    "clipping-changes-with-width",
    "Gradient clipping scales the wide model's steps by another factor than the narrow one's.",
    "The global norm depends on width. Raise the limit until it seldom applies.",
)
NOT_IN_OPTIMIZER = _warning(
    "not-in-optimizer",
    "Trainable parameters are in no optimizer, so they were taken as frozen.",
    "If that is meant, set requires_grad=False on them. Otherwise add them to the optimizer.",
)
ACTIVATIONS_ONLY = _warning(
    "activations-only",
    "The data holds activations alone, so these faults could not have been seen: a learning rate "
    "that is too small or half scaled, one tensor left out, a doubled readout multiplier, a "
    "wrong readout init, 1/sqrt(d) attention, and epsilon swamping the gradient.",
    "Run `check` on the model, which also measures each parameter's effective update.",
)
UNUSED_WAIVER = _warning(
    "unused-waiver",
    "The waiver {waiver!r} matches no finding that can be waived.",
    "Remove it, or check its spelling against a finding's kind or names.",
)
JUDGED_WITHOUT_TWIN = _warning(
    "no-twin",
    "The real models decided, since the exact check could not be made: at {where}, {reason}.",
    "It needs layers that treat all units alike, and does best with sizes in a whole ratio.",
)
JOINT_PATH = _warning(
    "joint-path",
    "Several sizes grow together: {sizes}. The verdict is for this path, by the real models.",
    "To grow them in other proportions, check each axis alone.",
)
FLAT_SOFTMAX = _warning(
    "gates-start-small",
    "The chosen experts get ever less of the router's softmax at init, so they start slowly.",
    "Training makes up for it. To avoid it, normalize the gates over the chosen experts.",
)
SEEDS_REPEAT = _warning(
    "identical-seeds",
    "Different seeds gave identical runs, which count as one.",
    "Remove the seeding from the model factories, so that each seed gets its own init.",
)

# Faults with a cause

STANDARD_PARAMETRIZATION = _fault(
    "standard-parametrization",
    "This is standard parametrization: no learning rate and no multiplier depends on width.",
    "`Parametrization(build, base_width)` does all of this.",
    has_both_signs=True,
)
INPUT_INIT = _fault("input-init", "Input or embedding weights start too {size} in wide models.")
HIDDEN_INIT = _fault(
    "hidden-init",
    "Hidden weights start too {size} in wide models.",
    supersedes=(PART_STARTS_SMALL,),
)
VECTOR_INIT = _fault(
    "vector-init", "Gains, biases or learned tokens start too {size} in wide models."
)
READOUT_INIT = _fault(
    "readout-init",
    "The readout starts too {size} in wide models.",
    "Or start it at zero.",
    supersedes=(READOUT_STARTS_SMALL,),
)
STRAY_MULTIPLIER = _fault(
    "stray-multiplier",
    "A multiplier depends on width, and neither an init nor a learning rate makes up for it.",
)
READOUT_MULTIPLIER_MISSING = _fault(
    "readout-multiplier-missing",
    "The readout is not scaled down by 1/width, so the output's updates grow.",
    "That is the multiplier on the logits, before or after the layer.",
    supersedes=(READOUT_STARTS_SMALL,),
)
READOUT_MULTIPLIER_DOUBLED = _fault(
    "readout-multiplier-doubled",
    "The readout is scaled down too far, so the output stops learning in wide models.",
    "That is the multiplier on the logits, before or after the layer.",
    supersedes=(READOUT_STARTS_SMALL,),
)
INNER_MULTIPLIER_MISSING = _fault(
    "readout-multiplier-missing",
    "An inner layer of a fixed output size, which muP treats as a readout, is not scaled down by "
    "1/width, so its updates grow.",
)
INNER_MULTIPLIER_DOUBLED = _fault(
    "readout-multiplier-doubled",
    "An inner layer of a fixed output size, which muP treats as a readout, is scaled down too far.",
)
ATTENTION_SCALE = _fault(
    "attention-scale",
    "Attention logits will {effect} with width once queries and keys align.",
    "For a head size d, the scale should go as 1/d, as sqrt(base d)/d does.",
)
INPUT_RATE = _fault(
    "input-rate", "Input or embedding weights get updates that {effect} with width."
)
VECTOR_RATE = _fault(
    "vector-rate", "Gains, biases or learned tokens get updates that {effect} with width."
)
READOUT_RATE = _fault(
    "readout-rate",
    "The readout's weights get updates that {effect} with width.",
    supersedes=(READOUT_STARTS_SMALL,),
)
FIXED_RATE = _fault(
    "fixed-rate", "Parameters with no width axis get updates that {effect} with width."
)
HIDDEN_RATE = _fault(
    "hidden-rate",
    "A hidden weight's learning rate is scaled wrongly, so its updates {effect} with width.",
)
HIDDEN_RATE_UNSCALED = _fault(
    "hidden-rate-unscaled",
    "A hidden weight's learning rate is not scaled, so its updates {effect} with width.",
)
HIDDEN_RATE_HALF_SCALED = _fault(
    "hidden-rate-half-scaled",
    "A hidden weight's learning rate is only half scaled, so its updates {effect} with width.",
)
HIDDEN_RATE_SCALED_TWICE = _fault(
    "hidden-rate-scaled-twice",
    "A hidden weight's learning rate is scaled twice, so its updates {effect} with width.",
)
TENSOR_LEFT_OUT = _fault(
    "tensor-left-out",
    "A hidden weight's learning rate is not scaled, unlike the other hidden weights', so its "
    "updates {effect} with width.",
)
ADAM_RULES_UNDER_SGD = _fault(
    "adam-rules-under-sgd",
    "The optimizer is SGD, but the learning rates are those for Adam.",
    has_both_signs=True,
)
SGD_RULES_UNDER_ADAM = _fault(
    "sgd-rules-under-adam",
    "The optimizer is Adam, but the learning rates are those for SGD.",
    has_both_signs=True,
)
RATES_OVERWRITTEN = _fault(
    "rates-overwritten",
    "The groups were built with muP's learning rates, but a scheduler or the training loop "
    "overwrites them.",
    "That is what you get if the schedule multiplies each group's own learning rate, as LambdaLR "
    "does, and writes no one value into every group. For DeepSpeed's WarmupLR or for OneCycle, "
    "give the maximum as a list, one a group.",
    supersedes=(SCHEDULE_FLOOR,),
)
SCHEDULE_DEPARTS = _fault(
    "rates-overwritten",
    "By step {t}, the schedule has changed the ratios between the learning rates of the {plural}, "
    "as a shared floor or one value for all groups does.",
    "Let the schedule multiply each group's own learning rate, its floor included, as LambdaLR "
    "can.",
    supersedes=(SCHEDULE_FLOOR,),
)
EPSILON = _fault(
    "epsilon",
    "The optimizer's epsilon swamps the gradient, which shrinks with width, so updates vanish.",
    "Or lower eps at every width, to 1e-12 say.",
    supersedes=(EPSILON_NEAR_GRADIENT,),
)
COUPLED_DECAY = _fault(
    "coupled-decay",
    "Weight decay is added to the gradient, which the optimizer then normalises. Gradients "
    "shrink with width, so decay takes over, and wide models stop learning.",
    "Use decoupled decay, as in AdamW.",
)
DECAY_GROWS = _fault(
    "decay-grows-with-width",
    "The share by which weight decay shrinks the weights in each step grows with width.",
    supersedes=(DECAY_CHANGES,),
)
OWN_DECAY_GROWS = _fault(
    "decay-grows-with-width",
    "The loop or the optimizer shrinks the weights in each step, by a share that grows with width.",
    "Make that share the same at every width.",
    supersedes=(DECAY_CHANGES,),
)
LOST_TO_ROUNDING = _fault(
    "updates-lost-to-rounding",
    "The weights are kept in half precision, which rounds away more of each step the wider the "
    "model is.",
    "Keep fp32 master weights, as autocast does, or round stochastically.",
    stands=True,
)
SATURATES = _fault(
    "saturates-with-width",
    "A function's input grows with width: at {where}, {reason}.",
    "Undo that growth ahead of the function. On logits, the multiplier of 1/width goes before a "
    "cap or a z-loss, not after it.",
)
NOT_TRAINED_WHEN_WIDE = _fault(
    "not-trained-when-wide",
    "Parameters train in the smallest model, but have no learning rate or no optimizer in the "
    "largest.",
    "Look for an integer division in the learning rate, or for a filter on shapes that builds "
    "the groups.",
)
RESIDUAL_BRANCHES_UNSCALED = _fault(
    "residual-branches-unscaled",
    "Residual branches are not scaled down with depth, so their updates add up in the stream.",
    "Multiply each residual branch by base_depth/depth (CompleteP), or by its square root while "
    "dividing the blocks' Adam learning rates by sqrt(depth/base) (Depth-muP). A norm that lies "
    "on the stream itself, as in a post-norm block, needs its learning rate divided by "
    "depth/base.",
)
BLOCK_RATE = _fault(
    "block-rate", "Taken together, the blocks' updates to the residual stream {effect} with depth."
)
DEPTH_RATE = _fault("depth-rate", "Updates outside the blocks {effect} with {axis}.")
DENSE_RATE = _fault(
    "dense-rate", "Updates outside the mixtures {effect} with the number of experts."
)
GATES_UNSCALED = _fault(
    "gates-unscaled",
    "A token's gates do not keep their sum as experts are added, so the experts' updates to the "
    "stream {effect}.",
    "Or scale the gates by that, or normalize them over the chosen experts.",
)
EXPERT_RATE = _fault(
    "expert-rate", "Taken together, the experts' updates to the stream {effect} with their number."
)
ROUTER_RATE = _fault("router-rate", "The router's updates {effect} with the number of experts.")
EXPERT_EPSILON = _fault(
    "epsilon",
    "The optimizer's epsilon swamps the gradient, which is shared among more and more experts.",
    "Or lower eps at every size, to 1e-12 say.",
)
PATH_UPDATES = _fault(
    "path-updates",
    "Updates {effect} along this path, through a wrong rule for {axes}.",
    "To find the setting, check along {axes} alone, with the other sizes fixed.",
)
SPECTRAL_NORM_GROWS = _fault(
    "grows-at-init",
    "A matrix has entries of the right size, but its spectral norm grows with width.",
    "Draw its entries independently and with mean zero: one sign, or a low rank, adds up.",
)
VANISHING_ACTIVATIONS = _fault(
    "vanishing-activations",
    "Outputs vanish with width at the last step, faster than any layer or multiplier makes them "
    "in muP.",
    "Look in the first module named for an init or a multiplier that is scaled twice. Run "
    "`check` on the model to find the tensor.",
)

# Faults for which no cause was found

MUTED_LAYER = _fault(
    "muted-layer",
    "The loss depends less and less on these layers as the model widens.",
    "Look after the first one named for a multiplier that falls with width, and make it constant.",
)
ATTENTION_INPUTS = _fault(
    "attention-scale",
    "Queries or keys change size with width, and the attention scale does not make up for it.",
    "Their product, times the head size and the scale, should be the same at every width.",
)
UPDATE_SIZE = _fault(
    "update-size",
    "Updates {effect} with width, and no learning rate, init or multiplier explains it.",
    "Look for a width-dependent multiplier on this layer's weight, input or output, or for "
    "gradient clipping under SGD.",
)
UNKNOWN_CAUSE = _fault(
    "unknown-cause",
    "This is out of tolerance, and the cause is unknown: the fix that it suggests was tried, and "
    "did not mend it.",
    "Look for an optimizer that ignores its groups' settings, for code that changes gradients or "
    "weights in the loop, or for a width-dependent factor inside the module.",
)
GROWS_AT_INIT = _fault(
    "grows-at-init",
    "Outputs grow with width before any update.",
    "Look at the first module named: its init (a std that ignores the fan-in gives +0.5), a "
    "multiplier in it or just before it, or a sum over width that should be a mean.",
    stands=True,
)
GROWS_IN_TRAINING = _fault(
    "grows-in-training",
    "Outputs grow with width in training.",
    "Look in the first module named, or just before it, for a multiplier or a sum over width "
    "whose terms training aligns, and try a lower learning rate.",
    stands=True,
)
INNER_GROWS = _fault(
    "grows-in-training",
    "An inner layer of a fixed output size, which muP treats as a readout, starts at full size. "
    "The layers before it align with its init, so its output grows with width in training.",
    "Let that size grow with width, or divide the layer's init by sqrt(width/base). In "
    "`Parametrization`, `overrides` can give it the role 'readout'.",
    stands=True,
)
ACTIVATIONS_GROW = _fault(
    "grows-in-training",
    "Outputs grow with width in training.",
    "Unless the init explains it, the usual causes are a hidden learning rate that does not fall "
    "as 1/width under Adam, and a missing 1/width on the logits. Run `check` on the model to "
    "find the tensor.",
)
GROWS_ALONG_PATH = _fault(
    "grows-along-path",
    "Outputs grow along this path, through a wrong rule for {axes}.",
    "To find the setting, check along {axes} alone, with the other sizes fixed.",
)
MIXTURE_GROWS = _fault(
    "grows-with-experts",
    "Outputs grow with the number of experts.",
    "Look in the first module named at the sum of a token's gates, and at the experts' init.",
    stands=True,
)
STREAM_GROWS_AT_INIT = _fault(
    "grows-at-init",
    "Outputs grow with depth before any update.",
    "Multiply each residual branch by base_depth/depth (CompleteP), or by its square root while "
    "dividing the blocks' Adam learning rates by sqrt(depth/base) (Depth-muP).",
)
STREAM_GROWS = _fault(
    "grows-in-training",
    "Outputs grow with depth in training.",
    "Multiply each residual branch by base_depth/depth (CompleteP), or by its square root while "
    "dividing the blocks' Adam learning rates by sqrt(depth/base) (Depth-muP).",
)
BEYOND_WAIVERS = _fault(
    "beyond-waivers",
    "More is out of tolerance than the waived findings account for.",
    "Check once with the waived faults mended, to learn whether these have a cause of their own.",
)

# Outcomes of training

DIVERGED_WHEN_LARGE = _outcome(
    "diverged",
    "Training diverged at {axis} {sizes}.",
    "Something grows with {axis}. Fix the other findings, or lower the lr to see it.",
    is_waivable=False,
)
WIDTHS_PART = _outcome(
    "widths-part",
    "The {plural} part between steps {before} and {t}: the {what} no longer scales with {axis} as "
    "it did.",
    "The optimizer's settings kept their scaling. Look for a multiplier, a loss term or a "
    "clipping threshold that changes there, or for an instability of the larger runs.",
)
SETTINGS_PART = _outcome(
    "widths-part",
    "The {plural} part between steps {before} and {t}: the {what} no longer scales with {axis} as "
    "it did.",
    "Look for a scheduler, a restart or a resume that sets it without its {axis} factor.",
)

# What keeps anything from being judged

SHORT_LADDER = _blocker(
    "short-ladder",
    "The {plural} ({sizes}) are too few or too close to fit.",
    "Use at least 3 {plural} that span 4x or more: {better}. The exact method needs two widths.",
)
SAME_SHAPES = _blocker(
    "same-shapes",
    "The model at {axis} {larger:g} is no larger than the one at {smaller:g}.",
    "Make each factory use its own {axis}. In a loop, bind it: `lambda n=n: build(n)`.",
)
MISLABELLED_WIDTHS = _blocker(
    "mislabelled-widths",
    "The layers grow only as {axis}^{growth:.2f}, which would hide faults.",
    "Key `models` by the hidden size itself, or by something proportional to it.",
)
NO_EXPERTS = _blocker(
    "no-experts",
    "No list of modules and no stack of matrices grows with the keys of the models.",
    "Key `models` by the number of experts in a mixture.",
)
STARTS_AS_SGD = _blocker(
    "starts-as-sgd",
    "The optimizer's first steps are SGD's, as RAdam's are, and would drown its later ones.",
    "Check with Adam or AdamW in its place. Their rules are the same.",
)
BASIS_UNSETTLED = _blocker(
    "basis-unsettled",
    "The optimizer takes its basis from earlier gradients, as SOAP does, so its first steps "
    "scale otherwise than its later ones.",
    "Check the inits and multipliers under AdamW, and this optimizer's learning rates by a sweep.",
)
NOTHING_TRAINED = _blocker(
    "nothing-trained",
    "Nothing really trained, and an untrained model looks flat even in SP.",
    "Record at least 2 steps, use a learning rate well above zero, and make sure that the "
    "optimizer holds this model's parameters and is stepped.",
)
ALL_DIVERGED = _blocker(
    "diverged",
    "Training diverged at {axis} {sizes}.",
    "Lower the learning rate until the smallest model trains, and check again.",
)
NO_TWIN = _blocker(
    "no-twin",
    "The exact check could not be made: at {where}, {reason}.",
    "It needs layers that treat all units alike, and does best with sizes in a whole ratio. The "
    "statistical method needs neither.",
)

# What stands in the way of a pass

NOTHING_TO_FIT = _obstacle(
    "nothing-to-fit",
    "No module has a non-zero activation at three {plural} or more.",
    "Record the same modules, under the same names, at every {axis}.",
    is_waivable=False,
)
DIVERGED = _obstacle(
    "diverged",
    "Training diverged at {axis} {sizes}.",
    "Lower the learning rate until the smallest model trains, and check again.",
    stands=True,
    is_waivable=False,
)
UNMEASURED = _obstacle(
    "unmeasured",
    "Parameters are trained, but their effect could not be measured.",
    "They are used inside TorchScript or a custom kernel, or in too few of the runs. Check a "
    "plain PyTorch version of the layer with a larger batch, or waive these names.",
)
OUTSIDE_THE_MODEL = _obstacle(
    "unmeasured",
    "The optimizer trains tensors that are not among the model's parameters.",
    "Register them on the model, as nn.Parameter or in an nn.ModuleList, or waive these names.",
)
WEIGHTS_REWRITTEN = _obstacle(
    "unmeasured",
    "Something other than the optimizer changes these weights, and hides its steps.",
    "If the loop prunes them or adds noise to them, check without that.",
)
GATES_UNSEEN = _obstacle(
    "unmeasured",
    "The experts' gates are read from the backward pass around a top-k, and none was recorded.",
    "Check with no loss scale, choose experts with torch's topk or argmax, and apply the gates to "
    "their outputs.",
)
SLOW_AXIS = _obstacle(
    "slow-axis",
    "Along this path {slow} grows only as {axis}^{power:.2f}, which would hide a fault.",
    "Check along {slow} alone, and then waive this.",
)
ATTENTION_UNSEEN = _obstacle(
    "attention-unseen",
    "These modules may hold attention whose logits were not seen, so its scale is unchecked.",
    "The exact method needs no view inside a kernel. Otherwise check with "
    "scaled_dot_product_attention or a plain softmax. If they have no query-key product, waive "
    "attention-unseen.",
)
TWIN_MISMATCH = _obstacle(
    "twin-mismatch",
    "The twin does not train as the narrow model does: at {where}, {reason}.",
    "Look for a loss term that is summed over width, a setting other than the learning rate that "
    "follows width, or code that treats parts of a tensor differently. If that is meant, as with "
    "preconditioner blocks of a fixed size, use the statistical method.",
    stands=True,
)
MAGNIFIED_PART = _obstacle(
    "twin-mismatch",
    "Some rows of a fused matrix start ever smaller than the rest, and a norm's input shrinks. "
    "If it restores their size, it enlarges their updates too.",
    "Give all rows one rule.",
    stands=True,
)
MAGNIFIED_TERM = _obstacle(
    "twin-mismatch",
    "An added term, such as a class token, seems to start smaller in the wide model, and a norm "
    "restores its size. That enlarges its updates too.",
    "Give it the same init at every width. If it has that, this is chance: use larger widths.",
    stands=True,
)
SETTING_BENDS = _obstacle(
    "twin-mismatch",
    "The twin answers for the narrowest and the widest model, but at width {width:g} a learning "
    "rate or an attention scale is {factor:.2g} times what lies between theirs.",
    "Work it out from the width by one formula.",
    stands=True,
)
METHODS_DISAGREE = _obstacle(
    "methods-disagree",
    "The exact check and the real models contradict each other on these tensors.",
    "The twin assumes independent entries at init, and an optimizer that treats a gradient of "
    "low rank as any other. If that is not so here, use the statistical method.",
    stands=True,
)
RANK_SENSITIVE = _obstacle(
    "no-twin",
    "The size of this optimizer's step depends on the rank of the gradient, which does not "
    "grow with width in a twin, or with a small batch.",
    "Use the default method, with more tokens in a batch than the widest model has units.",
)
NO_GRADIENT_YET = _obstacle(
    "no-gradient-yet",
    "Parameters had no gradient-driven update before the last step.",
    "Raise `steps`: each zero-initialised layer, and each step at a learning rate of zero, "
    "delays learning by one.",
)
STARTS_LATE = _obstacle(
    "no-gradient-yet",
    "Parameters begin to train only after the steps that were measured, and their optimizer's "
    "rule is not known.",
    "Raise `steps`, or let them train from the start for the check.",
)
UPDATE_TOO_SMALL = _obstacle(
    "update-too-small",
    "Updates are too small to tell from rounding.",
    "Raise the learning rate for the check. In half precision, also try fp32.",
)
UPDATE_LAGS = _obstacle(
    "update-lags",
    "The first updates shrink with width, although every setting follows muP. They may only be "
    "waiting for a zero or tiny init to grow.",
    "Use the default method, whose twin can tell. Otherwise look for noise or clipping on the "
    "gradients.",
)
MAY_BE_ROUNDED = _obstacle(
    "updates-lost-to-rounding",
    "The weights are in half precision, and the widest model's steps are under half an ulp.",
    "Keep fp32 master weights, as autocast does. With stochastic rounding, waive this.",
    stands=True,
)
MAY_VANISH = _obstacle(
    "vanishing-activations",
    "Outputs vanish as 1/width at the last step, which in muP only those of a multiplier do.",
    "If these modules are multipliers, waive them. Otherwise look in the first for an init or a "
    "multiplier that is scaled twice.",
)
MAY_GROW_AT_INIT = _obstacle(
    "grows-at-init",
    "Outputs grow with width before any update.",
    "Look at the first module named: its init (a std that ignores the fan-in gives +0.5), a "
    "multiplier in it or just before it, or a sum over width that should be a mean.",
)
GROWS_SLIGHTLY = _obstacle(
    "grows-slightly",
    "Outputs grow with {axis} in training, but not clearly by as much as a mistake in scaling "
    "causes, and every first update is in tolerance. Small models often lag behind.",
    "Start from larger {plural}, or lower the learning rate.",
    stands=True,
    is_chance=True,
)
NOISY = _obstacle(
    "noisy",
    "An exponent's interval straddles its tolerance.",
    "Use more seeds, a larger batch, or more or larger {plural}.",
    is_chance=True,
)
NOISY_INIT = _obstacle(
    "noisy",
    "The init seems to scale wrongly, but one draw of so few entries cannot tell.",
    "Use widths that are larger or further apart, or the default method.",
    is_chance=True,
)
IDENTICAL_SEEDS = _obstacle(
    "identical-seeds",
    "An exponent's interval straddles its tolerance, and different seeds gave identical runs.",
    "Remove the seeding from the model factories, so that each seed gets its own init.",
    is_chance=True,
)

# Exemptions

FROZEN = _exemption("frozen", "frozen")
UNUSED = _exemption("unused", "the loss does not depend on it, so it has no gradient")
ZERO_LR = _exemption("zero-lr", "its learning rate is zero at every step")
NO_GRADIENT = _exemption(
    "no-gradient",
    "its true gradient is zero (as for a bias before batch norm), so it moves on rounding noise",
)
MASK = _exemption("mask", "it holds infinities from the first step, as a mask does")
UNALIGNED = _exemption(
    "unaligned",
    "its first update shrinks only because it is not yet aligned, as with a large batch",
)

KINDS = tuple(value for value in list(globals().values()) if isinstance(value, Kind))
