defaults: [auto, _self_]

name: digits
