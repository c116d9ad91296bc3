name: cifar_cnn
_target_: lightning_geom.experiments.models.cifar_cnn
input_size: 32
normalize: mean_image
default_data: cifar10
epochs: 12
lr: 0.04
layers: null # automatic
