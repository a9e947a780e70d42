"""The windows of ``coalscope label`` and ``coalscope count``. `labelling` does their work."""
