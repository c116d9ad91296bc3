# @package _global_
name: approximation
study:
  _target_: lightning_geom.experiments.studies.approximation.run
  samples: 4000 # to fit, and as many again to test
  widths: [4, 8, 16, 32, 64, 128, 256, 512]
  weight_scale: 2.0 # standard deviation of the hidden weights and biases
