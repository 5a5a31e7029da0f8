"""The names that clients, the scheduler and workers agree on."""

PLUGIN = "hpcflow-contexts"

# Annotations of tasks
CONTEXT = "hpcflow_context"
SUBMITTED_IN = "hpcflow_in"  # The context in which the graph was submitted, which overrides that in which it was built.
DEVICE = "hpcflow_device"
FLOPS = "hpcflow_flops"
GPU_PART = "hpcflow_gpu_part"
GANG = "hpcflow_gang"
MEMBER_ADDRESS = "hpcflow_member_address"  # The worker that a gang's member must run on.
OWNER = "hpcflow_owner"
INPUTS = "hpcflow_inputs"

# Messages
REQUEST = "hpcflow_request"
FLUSH = "hpcflow-flush"
MEMBER = "hpcflow-member"
SHOW = "hpcflow-show"
RECALL = "hpcflow-recall"
RECALLED = "hpcflow-recalled"
HELLO = "hpcflow-hello"
LEAVING = "hpcflow-leaving"
AWAITS = "hpcflow-awaits"
CALL = "hpcflow_call"
EXAMINE = "hpcflow_examine"

# The topic of Dask's events under which the scheduler announces lost and refused workers
INCIDENTS = "hpcflow"
