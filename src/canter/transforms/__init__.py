"""What revises experience between the storage and the agent. `experience/transform.py` has their base.

The storage keeps what really happened, so a transform reaches every agent and kind of replay, and nothing goes stale.
This package lies above `runs`, so that each transform is one file together with what builds it from the settings.
"""
