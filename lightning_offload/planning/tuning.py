"""Every size in bytes that the engine was tuned to.

Read them as `tuning.NAME` at each use: the modelled benchmark scales them along with its models.
"""

_MIB = 1 << 20

# A tensor under this size costs more to move than its memory is worth, so it is the last to be offloaded.
SMALL = _MIB
# The same in a model that consists of small tensors.
TINY = 64 << 10
# The same for a saved activation.
SMALLEST_ACTIVATION = 1 << 10
# The weights in one piece of the update are this size, or a half or a quarter of it where RAM is short.
CHUNK = 8 * _MIB
# A device with this much memory is taken to be on PCIe 5, and any other on PCIe 4.
LARGE_DEVICE = 64 << 30
# A batch of gradients that ranks reduce together holds at most this, or one larger tensor.
REDUCE_BATCH = 25 * _MIB
# RAM that is left unplanned for what varies from step to step.
HOST_MARGIN = 72 * _MIB
# The same on a device, whose allocator cuts up its segments differently under each plan.
DEVICE_MARGIN = 256 * _MIB
# A chunk of logits, with its copies, takes at most this where the CPU computes.
HOST_LOGITS = 64 * _MIB
# The same on a device, which needs longer rows to keep busy.
DEVICE_LOGITS = 256 * _MIB
# Evicting mapped pages or trimming the heap is not worth it for less.
WORTH_RELIEVING = 8 * _MIB
# The heap is trimmed each time that this much has left it for the disk.
TRIM_AFTER = 64 * _MIB
# The first step touches library code and grows the heap, whatever the model.
WARM_UP = 96 * _MIB
# CUDA loads the kernels of cuBLAS and cuDNN into RAM as the first step meets them.
CUDA_WARM_UP = 1024 * _MIB
