"""Attention: patterns, positions, the planner, and the back ends that walk its plans. Internal."""
