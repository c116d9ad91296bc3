# @package _global_
defaults:
  - override /model: resnet18
  - override /data: image_folder
  - override /init: pretrained

name: audit
data:
  root: data/images # holds <class>/, or <split>/<class>/
study:
  _target_: lightning_geom.experiments.studies.auditing.audit_data
  layout: auto # what the top folders are: splits or classes
  batch_size: 32
  max_memory_gib: 4.0
