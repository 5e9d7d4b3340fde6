"""What a run says of its own learning: diagnostics among its metrics, findings, the summary and the curve.

All of it only reads, and never steers. It comes from the logs and from one eager pass over the newest experience, so no
algorithm computes it and no update pays for it.
"""
