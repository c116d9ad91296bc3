# @package _global_
defaults:
  - override /init: random_features

name: random_features
trainer:
  enable_progress_bar: false
study:
  _target_: lightning_geom.experiments.studies.random_features.run
  draws: 8 # random networks to choose from
  samples: 10000 # at most this many held-out samples are scored
