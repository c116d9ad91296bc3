"""The contract's set-ups on each device, real or pretended."""

import pytest

from tests import test_setups, test_steps, zoo
from tests.conftest import PRETENDED, REAL
from tests.contract import check_contract, outcome

SETUPS = test_setups.SETUPS | test_steps.SETUPS | zoo.SETUPS

_COMPILES = "Dynamo asks the CUDA driver about the device"
_OWN_GENERATOR = "the set-up draws from a CPU generator, which no real device accepts either"
_SCRIPTED = "TorchScript runs in C++, where the pretence cannot see new tensors"
# By set-up, the devices on which it cannot train even without the monitor. `docs/devices.md` lists them too.
CANNOT_RUN = {
    "own generator and cache": dict.fromkeys(["cuda", "mps", "pretended cuda", "pretended mps"], _OWN_GENERATOR),
    "64-true": dict.fromkeys(["mps", "pretended mps"], "MPS has no float64"),
    "TorchScript part": dict.fromkeys(["pretended cuda", "pretended mps"], _SCRIPTED),
    "compiled part": {"pretended cuda": _COMPILES},
    "compiled module": {"pretended cuda": _COMPILES},
}


def cases():
    """Yield every set-up on each real device, and on the two pretended ones in turn.

    A set-up puts planning and reading to the test, which treat both alike. Where a device's own limits come in, as
    with precision, it runs on both.
    """
    for number, (name, setup) in enumerate(SETUPS.items()):
        needs_both = name in CANNOT_RUN or "precision" in setup.trainer
        for device in REAL + (PRETENDED if needs_both else [PRETENDED[number % 2]]):
            yield pytest.param(*device.values, name, marks=device.marks)


@pytest.mark.parametrize(("device", "name"), list(cases()), indirect=["device"])
def test_training_is_untouched_and_measured(name, device, request):
    if reason := CANNOT_RUN.get(name, {}).get(request.node.callspec.params["device"]):
        if reason != _COMPILES:  # Whether Dynamo asks depends on what this process has compiled before.
            with pytest.raises(Exception, match=r"device|float64|CUDA"):
                outcome(SETUPS[name], [], accelerator=device, devices=1)
        pytest.skip(reason)
    check_contract(SETUPS[name], accelerator=device, devices=1)
