"""What the scheduler decides: where a server may go, and who is evicted for it.

The rules for hosts are in placement. For evictions, start at eviction_decision.
"""
