"""Prints how long training pauses when the leader is ended. It is a measurement, not a test:

/usr/bin/python3 -m pytest -s tests/kubernetes/time_takeover.py
"""

import signal
import statistics
import time

import pytest

from coordinators import Training
from processes import wait_for

TRIALS = 7


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda s: s.name)
def test_time_from_the_signal_to_further_steps(release, ending):
    training = Training(release.install(), "--steps=1000000000")
    training.advance()
    pauses = []
    for trial in range(TRIALS):
        time.sleep(1 + trial / TRIALS)  # Spreads the signals over the time between two renewals.
        leader = wait_for(release.leader)
        start = time.monotonic()
        leader.send_signal(ending)
        leader.wait()
        training.advance()
        pauses.append(time.monotonic() - start)
        release.start_coordinator(replacing=leader)
    training.stop()
    print(
        f"\n{ending.name}: median {statistics.median(pauses):.2f} s, "
        f"longest {max(pauses):.2f} s, of {TRIALS}"
    )
