defaults: [auto, _self_]

name: cifar10
