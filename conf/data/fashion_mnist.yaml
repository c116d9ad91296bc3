defaults: [auto, _self_]

name: fashion_mnist
