"""What the checks' processes import once, before they fork, without the libraries' remarks."""

import importlib
import logging

logging.disable(logging.WARNING)
importlib.import_module(f"{__package__}.checks")
logging.disable(logging.NOTSET)
