name: resnet18
_target_: lightning_geom.experiments.models.resnet18
input_size: 224
normalize: imagenet
default_data: cifar10
epochs: 10
lr: 0.02
layers: null # automatic
pretrained: timm/resnet18.a1_in1k
