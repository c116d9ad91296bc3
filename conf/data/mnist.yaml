defaults: [auto, _self_]

name: mnist
