name: checkpoint
_target_: lightning_geom.experiments.initialisation.checkpoint
path: null # a Lightning checkpoint or a state dict; with train=false, also a folder or a glob of them
