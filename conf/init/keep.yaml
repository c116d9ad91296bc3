name: keep # the weights that the model builds or loads for itself
_target_: lightning_geom.experiments.initialisation.keep
