"""What the scheduler decides: where a server may go, and who is evicted for it.

The rules for hosts are in placement. A *preemption* is all that one request does to
make room, and an *eviction* is the removal of one of its victims. So preemption.py says
which requests may evict, and the eviction_* files whom. Start at eviction_decision.
"""
