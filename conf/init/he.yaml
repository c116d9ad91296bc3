name: he
_target_: lightning_geom.experiments.initialisation.he
