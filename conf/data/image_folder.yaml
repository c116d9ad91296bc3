defaults: [auto, _self_]

name: image_folder # `root` holds train/<class>/ and val/<class>/ or test/<class>/
size: 32 # for a model with no input size of its own
