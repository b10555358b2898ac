"""Custom kernels. Those in numba or Triton are imported by the function that selects them."""

MAX_TRITON_LENGTH = 128  # of a sequence in `short_attention`; defined here so that reading it needs no Triton
