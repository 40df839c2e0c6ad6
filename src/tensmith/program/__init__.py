"""From a graph and its Plan to a Program: sizes, checks, memory, launches and control flow."""

from tensmith.program.entry import entry_points
from tensmith.program.gpu.launches import list_launches
from tensmith.program.ir import Program
from tensmith.program.lower import make_program
from tensmith.program.tables import table_functions

__all__ = ["Program", "entry_points", "list_launches", "make_program", "table_functions"]
