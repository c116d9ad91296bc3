"""Set-ups from further libraries and architectures, whose right numbers were written down without the monitor."""

from tests.zoo import handwritten, other, published, sequences, vision

SETUPS = vision.SETUPS | sequences.SETUPS | other.SETUPS | published.SETUPS | handwritten.SETUPS
