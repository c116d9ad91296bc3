_target_: lightning_geom.experiments.loggers.wandb_logger
project: lightning_geom
entity: null
group: null
tags: []
