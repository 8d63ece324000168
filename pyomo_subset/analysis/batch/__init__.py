"""A branch and bound that solves many small least-squares selections in one kernel call.

It serves the analyses, where the Python overhead of the general search would be most of the time.
"""
