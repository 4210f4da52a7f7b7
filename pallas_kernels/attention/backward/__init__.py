"""The backward pass, for every card: one kernel for the queries, and one for the keys and values.

Each gradient is summed by the one block that owns its rows, in a fixed order. That computes the
scores twice, and in return needs no atomic additions, so a call always gives the same bits.
"""
