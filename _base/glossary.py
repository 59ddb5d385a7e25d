"""What each kind of finding means. Report pages and the manual's reference both show these."""

FAULTS = {
    "standard-parametrization": "No learning rate and no multiplier depends on width. In a model "
    "that is meant to be in muP, the switch has no effect.",
    "hidden-rate-unscaled": "The learning rate of a hidden weight, whose fan-in and fan-out both "
    "grow, is the same at every width. Under Adam it should fall as 1/width.",
    "hidden-rate-half-scaled": "A hidden learning rate falls by half the right power: under Adam, "
    "as 1/sqrt(width).",
    "hidden-rate-scaled-twice": "A hidden learning rate falls by twice the right power, as when "
    "both the groups and the optimizer scale it.",
    "hidden-rate": "A hidden learning rate follows another wrong power of width.",
    "tensor-left-out": "One hidden learning rate is unscaled while most are right, as when a "
    "filter on names misses a tensor.",
    "input-rate": "The learning rate of an embedding or a first layer scales wrongly. u-muP lets "
    "the embedding's update fall as 1/sqrt(width) by design, and needs this waived.",
    "vector-rate": "The learning rate of a bias, a gain or a learned token scales wrongly.",
    "readout-rate": "The learning rate of the readout, whose fan-in alone grows, scales wrongly.",
    "fixed-rate": "The learning rate of a tensor that does not grow scales wrongly.",
    "adam-rules-under-sgd": "The optimizer is SGD, and all the learning rates are Adam's.",
    "sgd-rules-under-adam": "The optimizer is Adam, and all the learning rates are SGD's.",
    "rates-overwritten": "The groups were built right, and a scheduler or the loop writes over "
    "them, at once or later, as a floor for all groups does. It is only a warning if that floor "
    "is below a tenth of the wide model's learning rate.",
    "not-trained-when-wide": "In the large models only, a learning rate is zero or a tensor is in "
    "no optimizer.",
    "epsilon": "The optimizer's epsilon swamps the gradient, which shrinks with width.",
    "coupled-decay": "Decay that is added to the gradient, as in Adam but not in AdamW, takes "
    "over in wide models.",
    "decay-grows-with-width": "The share that decay takes of a weight in each step grows.",
    "updates-lost-to-rounding": "Half-precision weights with no master copy lose their steps. If "
    "that is only foreseen, the check is inconclusive.",
    "input-init": "The init of an embedding or a first layer, with its multipliers, scales "
    "wrongly. It should be the same at every width.",
    "hidden-init": "A hidden weight's init, with its multipliers, does not fall as "
    "1/sqrt(fan-in). It is only a warning if some rows of a fused matrix start ever smaller.",
    "vector-init": "The init of a gain, a bias or a learned token scales wrongly. It is only a "
    "warning if a parameter behind `exp` starts from other values, as Mamba's decays do.",
    "readout-init": "The readout's init, with its multipliers, does not fall as 1/width. Under "
    "Adam, one that starts smaller is only a warning.",
    "readout-multiplier-missing": "The logits have less than one factor of 1/width.",
    "readout-multiplier-doubled": "The logits have more than one factor of 1/width.",
    "stray-multiplier": "A layer has a multiplier that its init and learning rate ignore, such as "
    "sqrt(width) on embeddings.",
    "muted-layer": "A multiplier of about 1/width that only the backward pass shows.",
    "attention-scale": "Attention logits are scaled by 1/sqrt(d) while the head size d grows, or "
    "by a factor that depends on width while d is fixed.",
    "saturates-with-width": "The input of a nonlinear function grows, as when a cap or a "
    "z-loss on the logits comes before their 1/width.",
    "residual-branches-unscaled": "Along depth, the residual branches lack their multiplier.",
    "block-rate": "Along depth, the learning rates inside the blocks scale wrongly.",
    "depth-rate": "Along depth, the learning rates outside the blocks scale wrongly.",
    "gates-unscaled": "Along experts, a token's gates do not keep their sum.",
    "expert-rate": "Along experts, the experts' learning rate scales wrongly.",
    "router-rate": "Along experts, the router's learning rate scales wrongly.",
    "dense-rate": "Along experts, a learning rate outside the mixtures scales wrongly.",
    "grows-with-experts": "Outputs grow with the number of experts.",
    "path-updates": "On a joint path, updates are out of tolerance, and several axes could cause "
    "that. The finding names those to check alone.",
    "grows-along-path": "On a joint path, outputs grow, and several axes could cause that.",
    "update-size": "Updates are out of tolerance, and no setting explains it.",
    "grows-at-init": "Outputs, or a matrix's spectral norm, grow before any update.",
    "grows-in-training": "Outputs grow after some updates, and no first update explains it.",
    "vanishing-activations": "In a table of activations alone, an output falls faster than "
    "1/width. At 1/width, as a multiplier's output falls, the check is inconclusive.",
    "unknown-cause": "The fix that the measurement suggests was tried, and failed.",
    "diverged": "A loss or an output is not finite. It fails a check only if the small models "
    "train, and cannot be waived.",
    "widths-part": "In a watched run, something stops scaling as it did in the first steps.",
    "beyond-waivers": "More is out of tolerance than the waived findings can explain.",
    "fixes-without-effect": "The fixes were applied inside a script's proxies and changed nothing, "
    "so no proxy can stand in for the target.",
}

OBSTACLES = {
    "short-ladder": "The sizes are too few or too close. A fit needs three that span 4x, and five "
    "over 16x are better. It cannot be waived.",
    "same-shapes": "Two sizes gave the same model: a factory or a script ignores its size.",
    "mislabelled-widths": "The layers grow more slowly than the widths that name the models.",
    "nothing-trained": "No weight moved. That cannot pass, since an untrained model looks flat in "
    "SP too.",
    "update-too-small": "The learning rate is so low that updates cannot be told from rounding.",
    "no-gradient-yet": "A tensor had no gradient within the steps. Each zero-initialised layer, "
    "and each step at a learning rate of zero, delays learning by one.",
    "noisy": "An exponent's interval straddles its tolerance, although seeds were added up to "
    "`max_seeds`. A larger smallest width, a larger batch or a lower learning rate helps.",
    "identical-seeds": "The factories seed themselves, so every seed repeats one run. It is only "
    "a warning if the verdict is clear all the same.",
    "grows-slightly": "Outputs grow only in training, by an exponent whose interval reaches below "
    "+0.4, and no cause was found.",
    "unmeasured": "A tensor trains inside TorchScript or a custom kernel, is pruned by the loop, "
    "or is not among the model's parameters.",
    "no-twin": "The exact check needs a wide model made of copies of the narrow one, and none "
    "could be built. Under the default method it is only a warning, and the real models decide.",
    "twin-mismatch": "The wide model made of copies does not train as the narrow one does, and no "
    "power of width on a tensor explains it. That is never a pass.",
    "methods-disagree": "The exact check and the real models contradict each other on a tensor.",
    "update-lags": "First updates shrink although every setting is right, as they may behind a "
    "zero init. The exact check can tell.",
    "attention-unseen": "Activations pass through a kernel, such as flash-attn, that may hide an "
    "attention scale. The exact check needs no view inside it.",
    "starts-as-sgd": "The optimizer's first steps are SGD's, as RAdam's are.",
    "basis-unsettled": "The optimizer's first steps are unlike its later ones, as SOAP's are.",
    "no-experts": "The models are not keyed by their number of experts.",
    "slow-axis": "A size grows too slowly along a joint path for its faults to show.",
    "nothing-to-fit": "No module was recorded under one name at three sizes.",
}

WARNINGS = {
    "decay-changes-with-width": "Learning rate x decay falls with width. Conventions differ, so "
    "make it a choice.",
    "clipping-changes-with-width": "Under SGD, clipping shortens the steps by a factor that "
    "depends on width.",
    "eval-mode-scale": "The output scales differently in eval mode, or when the model is called "
    "without targets. Batch norm can do so until its statistics settle.",
    "epsilon-near-gradient": "Epsilon will swamp the gradient a little beyond the largest width.",
    "fixed-inner-size": "An inner size does not grow. If it should, the roles were misread.",
    "bias-behind-multiplier": "A bias is scaled down with its layer, and stops learning.",
    "not-in-optimizer": "Trainable parameters that no optimizer holds were taken as frozen.",
    "joint-path": "Several sizes grow together. The verdict holds for that path only, since two "
    "faults may cancel along it.",
    "gates-start-small": "With a fixed top-k, the chosen experts hold ever less of a softmax.",
    "widths-may-part": "As `widths-part`, in too few samples to rule out chance.",
    "activations-only": "The data came from another tool, so most faults could not be seen.",
    "resumed": "Some runs come from an earlier attempt. A changed global variable, or a file "
    "that your code opens, would not have been noticed.",
    "unused-waiver": "A waiver matches no finding.",
    "callbacks-not-run": "A check of a `Trainer` runs none of its callbacks.",
    "stand-in-model": "Without `--checkout`, `mupcheck neox` checks a model of our own.",
    "tensor-parallel-parts": "Under gpt-neox's model parallelism, sizes differ from the unsplit "
    "model's by a constant. Exponents do not.",
}

OF_SWEEPS = {
    "optimum-drifts": "Even the least drift that the intervals allow is above the tolerance, or "
    "the smallest model's best value wrecks a larger one. The sweep fails.",
    "uncertain-drift": "The drift can be neither accepted nor ruled out.",
    "optimum-on-edge": "The best value lies at an end of its grid, or in the outer twentieth of a "
    "search's range. Better ones may lie beyond.",
    "larger-is-worse": "A larger model has a higher loss than a smaller one.",
    "all-diverged": "No value kept a finite loss.",
    "no-effect": "Every value gave the same loss.",
    "few-values": "A size has too few values to show an optimum, and is outside the verdict.",
    "one-seed": "With one seed, the intervals rest on how smooth each curve is.",
    "same-seeds": "The seeds gave identical runs.",
    "missing-runs": "Runs that crashed, timed out or have no loss are left out. Only a loss that "
    "is not finite counts as divergence.",
    "other-settings": "A second setting varies in the table. It is held at its best value for the "
    "largest size.",
    "control-stays-put": "The control's optimum stays put too, so the sweep shows no difference.",
    "unchecked": "The search was made without a coordinate check.",
}

OF_FORECASTS = {
    "left-the-band": "Two points in a row of the large run's log lie on one side of its band.",
    "outside-the-band": "Only the log's latest point lies outside the band.",
    "log-not-compared": "The log reaches no point of a band.",
    "too-few-sizes": "A back-test needs four sizes along one axis, or seven along two.",
    "off-the-ladder": "The runs keep two sizes in one ratio, and the target has another.",
    "wide-interval": "The interval's ends are more than a factor of 4 apart.",
    "beyond-back-tests": "The target is further from the runs than any back-test reaches.",
    "parameter-count": "The table has several counts of parameters. Laws differ much with whether "
    "embeddings count.",
    "checkpoints": "Tokens grow with the step over at most 50 rows of a model, so each row counts "
    "as a finished run.",
}

MEANINGS = FAULTS | OBSTACLES | WARNINGS | OF_SWEEPS | OF_FORECASTS
