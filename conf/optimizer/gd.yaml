# @package _global_
optimizer:
  _target_: torch.optim.SGD
  lr: ${model.lr}
  weight_decay: 0.0
  one_cycle: false

data:
  batch_size: null
  mirror: false
