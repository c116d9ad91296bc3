name: mnist_cnn
_target_: lightning_geom.experiments.models.mnist_cnn
input_size: 28
normalize: mean_image
default_data: mnist
epochs: 8
lr: 0.02
layers: null # automatic
