"""The names that clients, the scheduler and workers agree on."""

PLUGIN = "hpcflow-contexts"

# Annotations of tasks
CONTEXT = "hpcflow_context"
DEVICE = "hpcflow_device"
FLOPS = "hpcflow_flops"
GPU_PART = "hpcflow_gpu_part"
GANG = "hpcflow_gang"

# Messages
REQUEST = "hpcflow_request"
FLUSH = "hpcflow-flush"
MEMBER = "hpcflow-member"
RECALL = "hpcflow-recall"
RECALLED = "hpcflow-recalled"
HELLO = "hpcflow-hello"
LEAVING = "hpcflow-leaving"
