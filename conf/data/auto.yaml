name: auto # the model's `default_data`, or the digits if that is neither on disk nor downloadable
root: data
download: true
batch_size: 100 # per device; null is the whole training set
num_workers: 0
mirror: null # random left-right flips in training; by default on for colour images
limit: null # use at most this many samples of each split
random_labels: false # permute the training labels, as a control
