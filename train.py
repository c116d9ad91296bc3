"""Train or measure a network. `python train.py --help` lists the options."""

from lightning_geom.experiments.cli import main

if __name__ == "__main__":
    main()
