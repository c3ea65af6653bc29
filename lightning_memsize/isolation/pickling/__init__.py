"""This package pickles any graph of the user's objects, for systems on which the sealed process cannot be a fork.

`isolation/shipping.py` is the entry point. The picklers form one hierarchy:

- `graph.py` has `GraphPickler`, which replaces an object that fails and goes on. `rebuilding.py` loads its output.
- `objects.py` has `ObjectPickler`, which knows functions, classes and instances, and, through `resources.py`, locks
  and files.
- `sending.py` and `copying.py` each add tensors and arrays, with the help of `tensors.py`. `Sender` is for another
  process, and leaves their bytes to `tensor_data.py`. `Copier` is for this process, and shares their memory.

`placeholder.py` has the object that arrives in place of one that could not be sent.
"""
