"""Errors that end the command with one message and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import InstantiationException
from lightning.fabric.utilities.exceptions import MisconfigurationException


class UsageError(Exception):
    """The message names the cause and the way out."""


@contextmanager
def reading_options(group: str) -> Iterator[None]:
    """While something is built from the user's options, its complaints are about those options."""
    try:
        yield
    except (InstantiationException, MisconfigurationException, ValueError, TypeError) as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
        raise UsageError(f"{group}: {cause}") from error
