"""Everything that reaches into other people's code. The folder has two jobs.

The first is to hold every private name that the package uses, of torch, Lightning, other libraries and Python itself.
Each name comes with the reason why no public one will do. These modules are named for the library or the feature that
they wrap, such as `torch_dispatch`, `lightning_loaders` and `dynamo`.

The second is to patch other people's objects, and to look inside them:

- `patching` is the one way to replace an attribute, and `effects` lists every effect that the package has.
- `imports` patches a library at the moment when it is imported.
- `collectives` patches process groups so that they never communicate.
- `objects` reads what an object holds, and `classes` and `callbacks` tell what kind of object it is.
- `origins` tells whose code a file is.
- `out_of_memory` and `gpu_state` read the errors of torch's allocators.
- `zeros` maps address space that takes no memory, in the way that each operating system needs.

Every module has tests in tests/compat, which fail when upstream changes something that the module relies on. As far as
possible, a private name is looked up when it is used and not on import, so a release that drops one costs the user a
partial estimate and a warning instead of an ImportError. `dynamo` and `inductor` do import private modules at their
top, and so are themselves imported only when a compiled step is rehearsed.
"""
