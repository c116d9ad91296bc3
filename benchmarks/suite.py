"""The benchmarks by name, in the order of the table."""

import logging
import warnings

from benchmarks import boundary, measuring, page, training
from benchmarks.harness import Bench, Row

SUITE = {
    benchmark.__name__: benchmark
    for benchmark in (
        measuring.resnet,
        measuring.cifar_cnn,
        measuring.vgg,
        training.epoch,
        training.delve,
        measuring.sketch,
        boundary.boundary,
        boundary.scaling,
        training.repeated,
        page.page,
    )
}


def run(name: str, bench: Bench) -> list[Row]:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")
    return list(SUITE[name](bench))
