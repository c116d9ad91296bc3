# @package _global_
name: mean_width
study:
  _target_: lightning_geom.experiments.studies.mean_width.run
  samples: 2000
  features: 128
  dimension: 3 # k: of each Gaussian, and the number of atoms in a sparse sample
  parts: 40 # L: Gaussians, or atoms
  dimensions: [1, 2, 4, 8] # for the bounds
  units: 1024
  depth: 8
  radius: 0.75 # of the covering balls, in RMS radii
  cap_features: 10000 # n and m of the counterexample to Theorem 6 as printed
  cap_units: 100
