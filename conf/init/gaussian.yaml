name: gaussian
_target_: lightning_geom.init_gaussian
gain: 1.0 # weights are N(0, gain / m)
seed: ${seed}
