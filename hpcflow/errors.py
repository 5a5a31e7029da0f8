"""The errors that users are meant to read."""


class HpcflowError(Exception):
    """A failure whose message is the whole story: what was found, what was expected and what to do.

    The command line prints it without a traceback. It crosses processes, so it takes its message alone.
    """


class InputError(HpcflowError, ValueError):
    """An argument or a data file that cannot be used."""


class ConvergenceError(HpcflowError, ArithmeticError):
    """An iteration that did not reach its goal, or left the finite numbers."""


class DeviceError(HpcflowError, RuntimeError):
    """A device that is missing, or too small for what was asked of it."""
