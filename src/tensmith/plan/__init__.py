"""Every performance choice: which nodes run together, with which kernels and configs, on which layouts."""

from tensmith.plan.ir import Group, Plan, Step
from tensmith.plan.planner import make_plan

__all__ = ["Group", "Plan", "Step", "make_plan"]
