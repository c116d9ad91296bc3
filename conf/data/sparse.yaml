defaults: [auto, _self_]

name: sparse # the class is that of the atom with the largest coefficient
samples: 5000
features: 128
sparsity: 3
atoms: 40
classes: 10
