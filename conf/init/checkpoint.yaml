name: checkpoint
_target_: lightning_geom.experiments.initialisation.checkpoint
path: null # a Lightning checkpoint or a state dict
