"""Private names along `from_pretrained` in transformers and diffusers, which has no public way to skip weights."""

# In transformers.

FIND_FILES = "_get_resolved_checkpoint_files"
"""The function that downloads the weights, and returns their paths and what the index of the shards says."""

SPREAD = "_get_device_map"
"""The function that asks the driver for free memory, to turn `device_map="auto"` into a device for each module."""

HUB_KERNELS = "_kernels_enabled"
"""The function that says whether layers are swapped for kernels that are downloaded from the Hub for this GPU."""

# In diffusers.

DIFFUSERS_FIND_INDEX = ("_fetch_index_file", "_fetch_index_file_legacy")
"""The functions that look for the index of a sharded checkpoint."""

DIFFUSERS_FIND_FILE = "_get_model_file"
"""The function that downloads a file of weights, and returns its path."""

DIFFUSERS_SPREAD = "_determine_device_map"
"""The function that turns `device_map="auto"` into a device for each module."""

PIPELINE_VARIANTS = "_identify_model_variants"
"""The function that looks among a pipeline's files for those of a variant such as "fp16". Finding none is an error."""

# In both.

LOAD = "_load_pretrained_model"
"""The method that takes a model on the meta device and a state dict, and converts, quantizes and places each weight."""

WARM_UP = ("caching_allocator_warmup", "_caching_allocator_warmup")
"""The functions that allocate and free one block as large as the model: that of transformers, and that of diffusers."""
