name: mlp
_target_: lightning_geom.experiments.models.mlp
widths: [256, 256, 256]
activation: relu # relu, cos, sigmoid, tanh, hardtanh or square
layer_scale: 1.0 # multiplies the weights of every layer after the first; one number, or one for each
bias: true
input_size: null # the data's own
normalize: mean_image
default_data: digits
epochs: 20
lr: 0.05
layers: null # automatic
