# @package _global_
defaults:
  - override /model: cifar_cnn
  - override /data: cifar10

name: cifar10
study:
  _target_: lightning_geom.experiments.studies.training.stages
  layer: pool3 # the paper's "last convolutional layer"; null is what the head reads
  paper_error: 0.18
