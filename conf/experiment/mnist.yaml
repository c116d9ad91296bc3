# @package _global_
defaults:
  - override /model: mnist_cnn
  - override /data: mnist

name: mnist
study:
  _target_: lightning_geom.experiments.studies.training.stages
  layer: pool2 # the paper's "last convolutional layer"; null is what the head reads
  paper_error: 0.01
