name: spirals
_target_: own_classes.Spirals
batch_size: 50
