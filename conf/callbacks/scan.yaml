defaults: [default, _self_]

scan:
  _target_: lightning_geom.BoundaryScan
  layer: null
  every_n_epochs: null
  log_samples: false
  max_memory_gib: 4.0
  dirpath: ${callbacks.geometry.dirpath}
  seed: ${seed}
