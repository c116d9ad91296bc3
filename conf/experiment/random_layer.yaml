# @package _global_
name: random_layer
study:
  _target_: lightning_geom.experiments.studies.random_layer.run
  samples: 500
  features: 128
  dimension: 3 # k: of each Gaussian, and the number of atoms in a sparse sample
  parts: 40 # L: Gaussians, or atoms
  widths: [64, 256, 1024, 4096, 16384]
  cell_widths: [2, 4, 8, 16, 32, 64, 128] # wider layers leave each sample alone in its cell
  dimensions: [2, 4, 8, 16] # for the recovery error against the mean width
  draws: 4 # layers averaged for each point
  pair_units: 2000000 # the width for Figures 2 and 3
