# @package _global_
name: gradient_flow
model:
  widths: [64, 64]
  activation: tanh # the lemma needs a Lipschitz gradient, which ReLU lacks
study:
  _target_: lightning_geom.experiments.studies.gradient_flow.run
  samples: 256
  step: 0.1 # the largest
  steps: 30 # of that size
  halvings: 4
  units: 128 # random features under the ridge head
  ridge: 0.05
