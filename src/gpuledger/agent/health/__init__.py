"""Judges whether this node is fit for work, for `gpuledger health`, for Slurm's hooks and for the agent.

`checker` reads the cards and the kernel log, hands what it read to each module in `checks`, and joins their outcomes
with the node's `history`. Every job's prolog waits for this package, so it imports no heavy library.
"""
