"""Scan plans: routes, sweep kinematics and cost estimates. Nothing here uses hardware."""

from acquisition.plan.planner import Plan, describe_plan, plan_scan, select_tables

__all__ = ["Plan", "describe_plan", "plan_scan", "select_tables"]
