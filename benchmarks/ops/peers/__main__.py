"""The script that a workflow file is timed beside: read the inputs, call the peer, and save its answer."""

import pickle
import sys
from pathlib import Path

import numpy as np

job, answer = map(Path, sys.argv[1:])
peer, given = pickle.loads(job.read_bytes())
np.save(answer, peer(**{name: read() for name, read in given.items()}))
