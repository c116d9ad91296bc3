name: gated
_target_: own_classes.Gated
width: 64
epochs: 10
lr: 0.1
