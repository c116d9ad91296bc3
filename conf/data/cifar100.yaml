defaults: [auto, _self_]

name: cifar100
