# @package _global_
defaults:
  - override /model: vgg19
  - override /init: gaussian # the paper's Figure 4 has init=pretrained and model.input_size=224

name: angles_by_depth
model:
  input_size: 64
study:
  _target_: lightning_geom.experiments.studies.angles_by_depth.run
  samples: 400
  depths: [8, 16] # counted in ReLU layers
  units: 2048 # the width of the dense network
