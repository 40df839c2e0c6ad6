"""Reading, merging and pruning logs."""

from tensmith.dispatch.autotvm import AutoTVMRecord
from tensmith.dispatch.log import load_from_file, merge, pick_best
from tensmith.dispatch.records import Trial, Verdict

__all__ = ["AutoTVMRecord", "Trial", "Verdict", "load_from_file", "merge", "pick_best"]
