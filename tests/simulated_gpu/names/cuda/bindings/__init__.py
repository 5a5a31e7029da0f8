"""The real cuda-bindings, with the simulated calls in place of its own. Any other call finds no driver."""

from importlib import import_module
from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)

for _name, _call in vars(import_module("tests.simulated_gpu.driver")).items():
    for _prefix, _module in (("cu", "driver"), ("nvrtc", "nvrtc")):
        if _name.startswith(_prefix) and callable(_call):
            setattr(import_module(f"{__name__}.{_module}"), _name, _call)
