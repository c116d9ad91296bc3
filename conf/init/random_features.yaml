name: random_features
_target_: lightning_geom.experiments.initialisation.random_features
frozen: null # how many weighted layers stay random; by default all but the head
gain: 2.0 # keeps the norm through a ReLU
seed: ${seed}
