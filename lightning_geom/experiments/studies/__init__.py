"""The `experiment` group: each study sets what a source predicts beside what we measure."""
