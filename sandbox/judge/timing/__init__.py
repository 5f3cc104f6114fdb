"""Times a correct candidate against its baselines.

A burst is a number of calls that are timed together. A turn is one burst of one runner, and a round is one turn of
each. For the time on the device, a burst is queued behind a gate: a wait on the stream that the judge releases.

The driver makes contexts and allocates for one process at a time, and can keep one waiting for seconds. So bursts are
rehearsed while the GPU is still shared, and the timing needs no new memory. On a GPU, a burst first waits briefly for
other processes' kernels to end, and for the driver to finish wiping freed memory.

The stopping rule, the noise model and the handling of stalled turns are in `statistics.py`, with their constants. What
a runner may claim is in `correction.py` and `timer.py`.
"""
