# @package _global_
defaults:
  - override /model: vgg19
  - override /data: image_folder
  - override /init: pretrained

name: imagenet
data:
  root: data/imagenet # holds val/<class>/
study:
  _target_: lightning_geom.experiments.studies.training.pretrained
  layer: null # the last one measured before the head
  samples: 1024
