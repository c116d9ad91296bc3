# @package _global_
name: depth_separation
study:
  _target_: lightning_geom.experiments.studies.depth_separation.run
  depths: [2, 3, 4] # L, of the shallow networks
  restarts: 16
  steps: 1500
