"""The Hydra application behind `python train.py` and `lightning-geom`. Its Python names are not public."""
