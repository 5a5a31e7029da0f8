"""How a step's result and a run's summary are written down, and read back."""
