"""Constants of the sketch format, which `retrieval.sketch` writes and the retrieval kernels read."""

import math

# Multiplying the unbiased estimate by this gives the least-squares one. The weights of unfetched tokens use it, because
# the exponential of a noisy unbiased logit overstates them.
LEAST_SQUARES_FACTOR = 2 / math.pi
# The standard deviation of an unbiased logit's error is about this times the key's scale and the projected query's
# norm: sqrt(pi / 2 - 1) * sqrt(2 / pi). Selection adds it to the estimate, because in a head with large logits the
# error can otherwise hide the token with the most weight.
ERROR_BOUND_FACTOR = 0.6
# Sparse prefill on x86 multiplies the fetch threshold by this, because its errors accumulate in the KV. At 30k tokens,
# halving it divides the divergence that sparse prefill adds by about three, and adds about a tenth to its time.
PREFILL_THRESHOLD_FACTOR = 1 / 64
# Indices in the last dimension of `SketchTensors.factors`.
KEY_MEAN_FACTOR = 0
VALUE_MEAN_FACTOR = 1
SCALE_FACTOR = 2
