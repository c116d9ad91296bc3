"""The `lightning-geom-report` command."""

import argparse

from lightning_geom.reporting.page.html import write_report


def main() -> None:
    """Write the HTML report of the stored runs that are named on the command line."""
    description = "Write the HTML report of a stored run, or of several overlaid."
    parser = argparse.ArgumentParser("lightning-geom-report", description=description)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a `geometry` folder, the folder that holds it, or a sweep's folder"
    )
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE", help="the file to write")
    parser.add_argument("--layer", help="the layer of the histograms (default: the features that the head reads)")
    arguments = parser.parse_args()
    try:
        write_report(*arguments.runs, path=arguments.output, layer=arguments.layer)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"Wrote {arguments.output}")
