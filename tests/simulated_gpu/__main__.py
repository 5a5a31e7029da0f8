"""Runs a command on simulated cards: python -m tests.simulated_gpu 0,1 hpcflow run pion.yaml --device gpu"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simulated_gpu import environment, event_log

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "event_log")
    status = subprocess.call(sys.argv[2:], env=environment(sys.argv[1], path))
    faults = event_log.faults(path)
sys.exit("\n".join(f"{fault.card}: {fault.detail}" for fault in faults) or status)
