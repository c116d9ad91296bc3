name: vgg19
_target_: lightning_geom.experiments.models.vgg19
input_size: 224
normalize: imagenet
default_data: cifar10
epochs: 10
lr: 0.005
layers: # the 16 convolutional ReLUs
  [features.1, features.3, features.6, features.8, features.11, features.13, features.15, features.17,
   features.20, features.22, features.24, features.26, features.29, features.31, features.33, features.35]
pretrained: IMAGENET1K_V1
