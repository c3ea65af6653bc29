"""The ops whose kernels take memory that no rule counts, so that the report can name them.

Ops are named as in rules: "mm", "sum.dim_IntList" or "namespace::name".
"""

import re

from lightning_memsize.records.notes import Omission
from lightning_memsize.records.target import Target

# Ops outside aten that allocate nothing but their outputs: those of other parts of torch, and torchvision's for
# detection.
_OPS_WITHOUT_SCRATCH = re.compile(
    r"(prims?|profiler|fsdp|streams|_?c10d\w*|_dtensor)::.*|torchvision::(nms|_?(ps_)?roi_(align|pool)(_backward)?)"
)
# The ops that call a library which alone knows the size of its workspace.
_OPS_BY_LIBRARY = {
    "cuFFT": re.compile(r"_fft_(r2c|c2r|c2c)"),
    "cuSOLVER": re.compile(
        r"_?linalg_(cholesky_ex|det|eig|eigh|eigvals|householder_product|inv_ex|ldl_factor_ex|ldl_solve|lstsq|lu"
        r"|lu_factor_ex|lu_solve|matrix_exp|matrix_sqrth|pinv|polar|qr|slogdet|solve_ex|solve_triangular|svd)"
        r"|_?cholesky(_inverse|_solve|_solve_helper)?|geqrf|ormqr|triangular_solve"
    ),
}


def is_unknown(name: str) -> bool:
    """Return whether the op is from outside aten, and not known to allocate only its outputs."""
    return "::" in name and not _OPS_WITHOUT_SCRATCH.fullmatch(_without_overload(name))


def omission_for(name: str, target: Target) -> Omission | None:
    """Return what an estimate leaves out for this op on the target, or None if it leaves out nothing."""
    name = _without_overload(name)
    if is_unknown(name):
        return Omission("unknown_op", name)
    if target.gpu is None:
        return None
    for library, ops in _OPS_BY_LIBRARY.items():
        if ops.fullmatch(name):
            return Omission("library_workspace", library)
    return None


def _without_overload(name: str) -> str:
    return name.partition(".")[0]
