_target_: torch.optim.SGD
lr: ${model.lr}
momentum: 0.9
nesterov: true
weight_decay: 5e-4
one_cycle: true # rise to `lr` and fall again; false keeps it constant
