"""Turns a config of LLaMA-Factory, Axolotl, TRL, open-r1 or ms-swift into an hp config."""

from hp_convert.conversion import Conversion
from hp_convert.lookups import Lookups
from hp_convert.output import as_yaml
from hp_convert.tools import convert, is_of_another_tool

__all__ = ["Conversion", "Lookups", "as_yaml", "convert", "is_of_another_tool"]
