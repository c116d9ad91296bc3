"""Set-ups from further libraries and architectures, whose right numbers were written down without the monitor."""

from tests.zoo import other, sequences, vision

SETUPS = vision.SETUPS | sequences.SETUPS | other.SETUPS
