"""The contract, on libraries and architectures that played no part in the design."""

import pytest

from tests.contract import check_contract
from tests.zoo import SETUPS


@pytest.mark.parametrize("name", SETUPS)
def test_training_is_untouched_and_measured(name):
    check_contract(SETUPS[name])
