_target_: lightning_geom.experiments.loggers.csv_logger
