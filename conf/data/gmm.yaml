defaults: [auto, _self_]

name: gmm # one class for each Gaussian
samples: 5000
features: 128
dimension: 4
components: 10
