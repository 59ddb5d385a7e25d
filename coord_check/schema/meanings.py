"""Each quantity in a user's words, for findings and for the manual's reference."""

from typing import NamedTuple


class Meaning(NamedTuple):
    """``words`` name it in a finding. If it ``is_relative``, it is over what muP calls for."""

    words: str
    definition: str
    is_relative: bool = False

    def named(self, owner: str = "") -> str:
        """Such as "the update of head.weight (relative to muP)"."""
        phrase = f"{self.words} of {owner}" if owner else self.words
        return f"{phrase} (relative to muP)" if self.is_relative else phrase


OF_THE_FORWARD_PASS = {
    "activation": Meaning("the output", "Each floating-point output of a module."),
    "eval_activation": Meaning("the output in eval mode", "The same, after the last step."),
    "change": Meaning(
        "the output's change", "The output less its value at init. It needs `fix_data`."
    ),
    "update": Meaning(
        "the effective update",
        "What a parameter's having moved adds to its layer's output: (W_t - W_0) x_t for a linear "
        "layer. The one operation that applies the parameter is run again on its change, so it is "
        "found in any layer, and survives TF32 and bf16. One that is not linear in the parameter "
        "is run with its initial value instead, and a fused RNN is linearised at init.",
    ),
    "propagated": Meaning(
        "the propagated change", "The rest of a linear layer's change: W_0 (x_t - x_0)."
    ),
    "attention": Meaning(
        "the attention logit", "Attention logits before masks and biases, fused or by hand."
    ),
    "attention_bound": Meaning(
        "the aligned attention logit",
        "|q| |k| x head size x scale: the logits once training has aligned queries and keys.",
    ),
    "query_change_bound": Meaning("the aligned logit's change", "The same for the change of q."),
    "attention_scale": Meaning("the attention scale", "The factor on the logits."),
    "head_size": Meaning("the head size", "The length of a query."),
    "input": Meaning("the input", "A module's inputs, for `input_statistics`."),
    "parameter": Meaning("the parameter", "A module's parameters, for `parameter_statistics`."),
    "loss": Meaning("the loss", "That of the step."),
    "without_targets": Meaning(
        "the output without targets",
        "The logits of a call without targets, over the logits inside the model's loss.",
    ),
    "choices": Meaning("the number of experts", "How many a router chooses among."),
    "top_k": Meaning("the top-k", "How many of them it chooses."),
    "after_softmax": Meaning("the router's softmax", "1 if it chooses after a softmax over all."),
    "normalized_gates": Meaning("the gates' norm", "1 if the chosen gates are normalized."),
    "output_gradient": Meaning("the mixture's gradient", "The loss's gradient at its output."),
    "opaque": Meaning("the unseen kernel", "1 for a module with a kernel whose inside is unseen."),
}

OF_A_PARAMETER = {
    "size": Meaning("the size", "Its number of entries."),
    "stack": Meaning("the stack", "The number of matrices in it, as of stacked experts."),
    "gradient": Meaning("the gradient", "What the optimizer got, without a loss scale."),
    "lr": Meaning("the learning rate", "Its group's, at the moment of the step."),
    "built_lr": Meaning("the initial learning rate", "The one that its group was built with."),
    "weight_decay": Meaning("the weight decay", "Its group's."),
    "momentum": Meaning("the momentum", "Its group's."),
    "ns_steps": Meaning("the number of Newton-Schulz steps", "Its group's, under Muon."),
    "spectral_norm": Meaning("the spectral norm", "In a watched run, by power iteration."),
    "step_spectral_norm": Meaning("the step's spectral norm", "The same of one update."),
    "outside_model": Meaning("the unlisted tensor", "1 if it is trained, and no model lists it."),
}

OF_AN_OPTIMIZER = {
    "gradient_power": Meaning(
        "the gradient's power",
        "A second optimizer of the same class and settings steps a tiny tensor. Its step goes as "
        "lr x gradient^`gradient_power` x weight^`weight_power`. This is 1 for SGD, and else 0.",
    ),
    "weight_power": Meaning("the weight's power", "1 for LAMB, LARS and torch's Adafactor."),
    "idle_steps": Meaning("the idle steps", "How many first steps only fill the state."),
    "entrywise": Meaning(
        "the entrywise step",
        "1 if each entry moves against its own gradient. Muon and Shampoo are not, and are judged "
        "by their measured updates, as is an optimizer that cannot be built a second time.",
    ),
    "eps": Meaning(
        "the epsilon", "The gradient at which the step is halved: sqrt(10 eps) for Adadelta."
    ),
    "l2_decay": Meaning("the coupled decay", "Weight decay that is added to the gradient."),
    "independent_decay": Meaning("the independent decay", "1 if decay ignores the learning rate."),
    "starts_as_sgd": Meaning("the start as SGD", "1 if the first steps are SGD's."),
    "rank_sensitive": Meaning(
        "the dependence on rank", "1 if the step's size depends on the gradient's rank."
    ),
    "sized_by_eps": Meaning("the size by epsilon", "1 if a smaller `eps` shortens all steps."),
    "optimizer_class": Meaning("the optimizer", "Its name is in the column `module`."),
    "model_class": Meaning("the model", "Likewise."),
}

OF_A_USE = {
    "fan_in": Meaning("the fan-in", "The terms that are summed for one output."),
    "fan_out": Meaning("the fan-out", "The outputs that one input reaches."),
    "output_size": Meaning("the output's size", "Its number of entries."),
    "init_rms": Meaning("the init", "The weight's root mean square at init."),
    "weight_change": Meaning("the weight's change", "W_t - W_0."),
    "layer_input": Meaning("the layer's input", "What the weight is applied to."),
    "layer_output": Meaning("the layer's output", "The result of that."),
    "layer_gradient": Meaning("the layer's gradient", "The loss's gradient at that output."),
    "multiplier": Meaning(
        "the multiplier",
        "All scalars on the layer, followed through the forward pass, so that `head(x / m)` and "
        "`head(x) / m` read alike.",
    ),
    "inner_multiplier": Meaning("the module's multiplier", "Those that its own module applies."),
    "weight_multiplier": Meaning(
        "the weight's multiplier", "Those on the weight, before it is applied, if there are any."
    ),
    "normalized": Meaning("the weight's norm", "1 if the weight is divided by its own norm."),
    "input_multiplier": Meaning("the input's multiplier", "Those on the layer's input."),
    "settled_multiplier": Meaning("the branch's multiplier", "Those met up to a sum."),
    "constant_multiplier": Meaning("the multiplier", "In a watched run, the plain numbers."),
    "total_multiplier": Meaning("the multiplier", "Those, and the scalar tensors."),
    "gradient_share": Meaning("the gradient's share", "The share of the change not due to decay."),
    "repeats": Meaning("the repeats", "How often one call of a module applies it."),
    "beyond_half": Meaning("the weight's precision", "0 if half precision holds the weight."),
    "reaches_output": Meaning("the path to the loss", "1 if the layer makes the model's output."),
    "reaches_gate": Meaning("the path to a gate", "1 if it feeds a gate, as a router does."),
    "reaches_norm": Meaning("the path to a norm", "1 if a norm reads the layer's output."),
}

DERIVED = {
    "init_gain": Meaning("the gain at init", "The factor by which a matrix scales its input."),
    "aligned_update": Meaning(
        "the effective update",
        "|W_t - W_0| x fan-in x |x|: the effective update if it were fully aligned with its input. "
        "For a step that depends on the gradient's rank, the same at full rank.",
    ),
    "rate_gain": Meaning("the learning rate", "It is 1 at every width in muP.", is_relative=True),
    "scale_times_head_size": Meaning("attention scale x head size", "It is constant in muP."),
    "sensitivity": Meaning(
        "the effect on the loss",
        "How strongly the loss responds to a layer's output, over its strongest response to any.",
    ),
    "shrinkage": Meaning("learning rate x decay", "The share that decay takes in a step."),
    "travel": Meaning("the weight's movement", "Its change over its optimizer's nominal step."),
}

OF_THE_TWIN = {
    "twin_init": Meaning(
        "the scale at init",
        "An init with its multipliers, or an attention scale.",
        is_relative=True,
    ),
    "twin_step": Meaning("the update", "A tensor's step.", is_relative=True),
    "twin_epsilon": Meaning("epsilon's effect on the update", "How far it holds the step back."),
    "twin_spectral": Meaning("the spectral norm", "That of the real init.", is_relative=True),
    "twin_activation": Meaning("the output", "A module's real output at init."),
    "twin_shrinkage": Meaning("learning rate x decay", "As `shrinkage`."),
}

MEANINGS = OF_THE_FORWARD_PASS | OF_A_PARAMETER | OF_AN_OPTIMIZER | OF_A_USE | DERIVED | OF_THE_TWIN
