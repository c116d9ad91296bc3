defaults:
  - _self_
  - model: mlp
  - data: auto
  - init: he
  - optimizer: sgd
  - trainer: default
  - logger: wandb
  - callbacks: default
  - experiment: null

seed: 0
train: true # false measures the network as `init` leaves it
resume: null # a checkpoint of this application to continue from
name: null # the run is called name-data, or by default model-data-init
study: null # set by `experiment`

init:
  path: null # for init=checkpoint; it stands here so that a sweep over `init` can set it

hydra:
  job:
    name: train
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}
  help:
    app_name: lightning-geom
    header: Train or measure a network, and see what each layer does to the geometry of its data.
