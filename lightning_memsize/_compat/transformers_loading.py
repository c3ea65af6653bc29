"""Private names along `from_pretrained` in transformers and diffusers, which has no public way to skip weights."""

FIND_FILES = "_get_resolved_checkpoint_files"
"""It downloads the weights, and returns their paths and what the index of the shards says."""
LOAD = "_load_pretrained_model"
"""The method that takes a model on the meta device and a state dict, and converts, quantizes and places each weight."""
SPREAD = "_get_device_map"
"""It asks the driver for free memory, to turn "auto" into a device for each module."""
HUB_KERNELS = "_kernels_enabled"
"""Whether layers are swapped for kernels from the Hub, which are downloaded for the card at hand."""

DIFFUSERS_FIND_INDEX = ("_fetch_index_file", "_fetch_index_file_legacy")
DIFFUSERS_FIND_FILE = "_get_model_file"
DIFFUSERS_SPREAD = "_determine_device_map"
WARM_UP = ("caching_allocator_warmup", "_caching_allocator_warmup")
"""Of each library. They allocate and free one block as large as the model."""
PIPELINE_VARIANTS = "_identify_model_variants"
"""It looks among a pipeline's files for those of a variant such as "fp16", and finding none is an error."""
